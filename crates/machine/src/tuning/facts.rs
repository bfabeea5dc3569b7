//! What the host offers a machine. Nothing here changes the host.

use std::sync::LazyLock;

use kvm_ioctls::Kvm;
use tandem_spec::Error;

use crate::arch;
use crate::kvm::support::can_set_halt_poll;
use crate::virtualization::Virtualization;

/// All that is read here, besides /proc/self.
pub(super) const FILES: [&str; 5] = [
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/stat",
    "/sys/fs/cgroup",
    "/sys/kernel/mm/transparent_hugepage",
];

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T>>;

/// What takes a file to find out is read only if it is asked for.
pub struct HostFacts {
    pub(super) is_hardware: bool,
    pub(super) can_set_halt_poll: bool,
    pub(super) can_disable_idle_exits: bool,
    /// KVM can announce a page fault to the guest.
    pub has_async_pf: bool,
    pub(super) has_huge_pages: Lazy<bool>,
    pub(super) spare_cpus: Lazy<usize>,
    pub(super) available_memory: Lazy<Option<u64>>,
}

impl HostFacts {
    /// Opens KVM to ask it.
    pub fn probe() -> Result<Self, Error> {
        let kvm = crate::kvm::open_device()?;
        Ok(Self::new(&kvm, &arch::Cpuid::new(&kvm)?))
    }

    pub(crate) fn new(kvm: &Kvm, cpuid: &arch::Cpuid) -> Self {
        let has_huge_pages = || {
            let setting = read("/sys/kernel/mm/transparent_hugepage/enabled");
            setting.contains("[always]") || setting.contains("[madvise]")
        };
        Self {
            is_hardware: arch::virtualization() == Virtualization::Hardware,
            can_set_halt_poll: can_set_halt_poll(kvm),
            can_disable_idle_exits: arch::can_disable_idle_exits(kvm),
            has_async_pf: cpuid.has_async_pf(),
            has_huge_pages: Lazy::new(Box::new(has_huge_pages)),
            spare_cpus: Lazy::new(Box::new(spare_cpus)),
            available_memory: Lazy::new(Box::new(available_memory)),
        }
    }

    /// Whether a process gets transparent huge pages when it asks.
    pub fn has_huge_pages(&self) -> bool {
        *self.has_huge_pages
    }

    /// The CPUs that this process could keep busy now without taking from another.
    pub fn spare_cpus(&self) -> usize {
        *self.spare_cpus
    }

    pub(super) fn available_memory(&self) -> Option<u64> {
        *self.available_memory
    }

    #[cfg(test)]
    pub(super) fn made_up(spare_cpus: usize, memory: u64) -> Self {
        Self {
            is_hardware: true,
            can_set_halt_poll: true,
            can_disable_idle_exits: true,
            has_async_pf: true,
            has_huge_pages: Lazy::new(Box::new(|| true)),
            spare_cpus: Lazy::new(Box::new(move || spare_cpus)),
            available_memory: Lazy::new(Box::new(move || Some(memory))),
        }
    }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

fn spare_cpus() -> usize {
    // The fourth field counts the tasks that can run at this moment, with this one. Whoever
    // started us may be among them for a moment.
    let look = |_| {
        std::thread::sleep(std::time::Duration::from_micros(300));
        read("/proc/loadavg").split([' ', '/']).nth(3)?.parse::<usize>().ok()
    };
    let running = (0..3).filter_map(look).min();
    let online = read("/proc/stat").lines().skip(1).filter(|it| it.starts_with("cpu")).count();
    let allowed = std::thread::available_parallelism().map_or(0, usize::from);
    running.map_or(0, |running| (online + 1).saturating_sub(running).min(allowed))
}

/// The least of what the host has, and of what each cgroup above this process has left.
fn available_memory() -> Option<u64> {
    let meminfo = read("/proc/meminfo");
    let kib = meminfo.split_once("MemAvailable:")?.1.split_whitespace().next()?;
    let on_host = kib.parse::<u64>().ok()? << 10;
    let groups = read("/proc/self/cgroup");
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let left = std::path::Path::new(own).ancestors().filter_map(|group| {
        let number =
            |file| read(&format!("/sys/fs/cgroup{}/{file}", group.display())).trim().parse();
        Some(u64::saturating_sub(number("memory.max").ok()?, number("memory.current").ok()?))
    });
    Some(left.fold(on_host, u64::min))
}

//! What the host offers a machine. Nothing here changes the host.

use std::sync::LazyLock;

use kvm_ioctls::Kvm;
use tandem_spec::Error;

use crate::arch;
use crate::kvm::support::can_set_halt_poll;
use crate::virtualization::Virtualization;

/// The paths that this module reads, besides /proc/self.
pub(super) const FILES: [&str; 5] = [
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/stat",
    "/sys/fs/cgroup",
    "/sys/kernel/mm/transparent_hugepage",
];

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T>>;

/// The host's capabilities and load. Facts that need a file to be read are found on first use.
pub struct HostFacts {
    pub(super) is_hardware: bool,
    pub(super) can_set_halt_poll: bool,
    pub(super) can_disable_idle_exits: bool,
    /// Whether KVM supports asynchronous page faults.
    pub has_async_pf: bool,
    pub(super) has_huge_pages: Lazy<bool>,
    pub(super) spare_cpus: Lazy<usize>,
    pub(super) available_memory: Lazy<Option<u64>>,
}

impl HostFacts {
    /// Opens /dev/kvm and queries it.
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

    /// How many CPUs this process could keep busy now without taking time from another process.
    pub fn spare_cpus(&self) -> usize {
        *self.spare_cpus
    }

    pub(super) fn available_memory(&self) -> Option<u64> {
        *self.available_memory
    }

    #[cfg(test)]
    pub(super) fn fake(spare_cpus: usize, memory: u64) -> Self {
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
    // The fourth field of /proc/loadavg counts the runnable tasks, including this one. Our parent
    // may still be running for a moment, so take the lowest of three samples.
    let sample = |_| {
        std::thread::sleep(std::time::Duration::from_micros(300));
        read("/proc/loadavg").split([' ', '/']).nth(3)?.parse::<usize>().ok()
    };
    let running = (0..3).filter_map(sample).min();
    let online = read("/proc/stat").lines().skip(1).filter(|it| it.starts_with("cpu")).count();
    let allowed = std::thread::available_parallelism().map_or(0, usize::from);
    running.map_or(0, |running| (online + 1).saturating_sub(running).min(allowed))
}

/// The host's available memory, or less if this process's cgroup or an ancestor has less left.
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

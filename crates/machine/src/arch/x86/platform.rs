//! Sets up a VM for a given kernel on this host: its RAM, its tables and its vCPUs.

use std::io;
use std::sync::LazyLock;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_CAP_X86_DISABLE_EXITS, KVM_PMU_CAP_DISABLE,
    KVM_X86_DISABLE_EXITS_HLT, KVM_X86_DISABLE_EXITS_PAUSE, kvm_enable_cap,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tandem_devices::pci::Windows;
use tandem_devices::ram::Ram;
use tandem_os::{Context, OsError};
use tandem_spec::{Error, ErrorKind, Tuning};

use super::board::{Board, LEGACY_LINES};
use super::cpuid::{Cpuid, has_virtualization_extensions};
use super::firmware::{self, Inventory};
use super::loader::Kernel;
use super::{entry, halt_guard, layout};
use crate::virtualization::Virtualization;

pub(crate) struct Platform {
    pub(crate) kernel: Kernel,
    pub(crate) cpuid: Cpuid,
    pub(super) windows: Windows,
}

impl Platform {
    pub(crate) fn new(kvm: &Kvm, kernel: Kernel) -> Result<Self, Error> {
        // Refuse now: Linux would run slowly for minutes, and then stop at an instruction that this
        // KVM cannot emulate.
        if kernel.is_linux && virtualization() == Virtualization::Software {
            return Err(Error::new(
                ErrorKind::Kvm,
                "this host's KVM cannot run Linux: the CPU offers neither VT-x nor AMD-V, so only \
                 small freestanding guests work. Put `tandem with-kvm` before the command to run \
                 it in an emulated host",
            ));
        }
        let cpuid = Cpuid::new(kvm)?;
        let windows = layout::pci_windows(kernel.ram_size(), cpuid.address_bits())?;
        Ok(Self { kernel, cpuid, windows })
    }

    /// Writes the tables that tell the kernel of `board`.
    pub(crate) fn describe(&self, board: &Board, ram: &Ram) -> Result<(), Error> {
        let inventory = Inventory {
            cpus: self.kernel.cpus,
            serial_ports: board.serial.len(),
            windows: &self.windows,
            slots_with_pin: board.pci.slots_with_pin(),
        };
        firmware::write(ram, &self.kernel.places, &inventory)
    }

    pub(crate) fn fingerprint(&self, tuning: &Tuning, to: &mut dyn io::Write) -> io::Result<()> {
        let cpuid =
            self.cpuid.tuned(tuning).for_vcpu(0, self.kernel.cpus).map_err(io::Error::other)?;
        writeln!(to, "{:?}", cpuid.as_slice())?;
        self.kernel.fingerprint(to)
    }

    /// Chooses what KVM emulates. Call it before there is a vCPU.
    pub(crate) fn create_chips(
        &self,
        kvm: &Kvm,
        vm: &VmFd,
        tuning: &Tuning,
    ) -> Result<(), OsError> {
        if !tuning.idle_exits {
            let exits = KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE;
            enable(vm, KVM_CAP_X86_DISABLE_EXITS, optional_exits(kvm) & exits)
                .context("turn HLT and PAUSE exits off")?;
        }
        // AMD's first four performance counters have no bit in CPUID that could hide them.
        if kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
            enable(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE).context("turn the PMU off")?;
        }
        vm.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
        create_local_apics(vm)
    }

    /// Creates the vCPUs. The first starts at the kernel's entry point, and the others wait for it
    /// to start them.
    pub(crate) fn create_vcpus(
        &self,
        vm: &VmFd,
        ram: &Ram,
        tuning: &Tuning,
    ) -> Result<Vec<VcpuFd>, Error> {
        let (cpuid, mut vcpus) = (self.cpuid.tuned(tuning), Vec::new());
        for id in 0..self.kernel.cpus {
            let vcpu = vm.create_vcpu(id.into()).context("create a vCPU")?;
            vcpu.set_cpuid2(&cpuid.for_vcpu(id, self.kernel.cpus)?)
                .context("set a vCPU's CPUID")?;
            entry::set_msrs(&vcpu, &cpuid)?;
            vcpus.push(vcpu);
        }
        if let Some(boot_cpu) = vcpus.first() {
            entry::enter(boot_cpu, ram, self.kernel.entry(), &self.kernel.places)?;
            // KVM rebuilds its map of APIC IDs here. Before that the map lacks the last vCPU, which
            // then misses its start-up interrupt.
            entry::set_virtual_wire_mode(boot_cpu)?;
        }
        Ok(vcpus)
    }
}

/// Leaves the PICs, the IOAPIC and the PIT to the VMM. With them, KVM takes 15 ms to close a VM.
pub(crate) fn create_local_apics(vm: &VmFd) -> Result<(), OsError> {
    enable(vm, KVM_CAP_SPLIT_IRQCHIP, LEGACY_LINES).context("create the interrupt controllers")
}

fn enable(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap { cap, args: [argument.into(), 0, 0, 0], ..Default::default() })
}

/// The kind of KVM that this CPU allows.
pub(crate) fn virtualization() -> Virtualization {
    match has_virtualization_extensions() {
        true if halt_guard::is_emulated() => Virtualization::Emulated,
        true => Virtualization::Hardware,
        false => Virtualization::Software,
    }
}

/// The files that say whether KVM uses the CPU's nested paging.
pub(crate) const PAGING_SETTINGS: [&str; 2] =
    ["/sys/module/kvm_intel/parameters/ept", "/sys/module/kvm_amd/parameters/npt"];

/// Whether KVM may keep its own copies of a guest's page tables.
pub(crate) fn shadows_page_tables() -> bool {
    static HAS_NESTED_PAGING: LazyLock<bool> = LazyLock::new(|| {
        let is_on = |path| std::fs::read(path).is_ok_and(|it| matches!(it[..], [b'Y' | b'1', ..]));
        PAGING_SETTINGS.into_iter().any(is_on)
    });
    !*HAS_NESTED_PAGING
}

/// Whether KVM can turn HLT exits off, so that an idle guest keeps its host CPU.
pub(crate) fn can_disable_idle_exits(kvm: &Kvm) -> bool {
    optional_exits(kvm) & KVM_X86_DISABLE_EXITS_HLT != 0
}

fn optional_exits(kvm: &Kvm) -> u32 {
    kvm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).try_into().unwrap_or(0)
}

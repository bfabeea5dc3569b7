//! Sets up a VM for a given kernel on this host: its RAM, interrupt controllers and vCPUs.

use kvm_bindings::{
    KVM_CAP_X86_DISABLE_EXITS, KVM_PIT_SPEAKER_DUMMY, KVM_X86_DISABLE_EXITS_HLT,
    KVM_X86_DISABLE_EXITS_PAUSE, kvm_enable_cap, kvm_pit_config,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tandem_devices::pci::Windows;
use tandem_os::{Context, OsError};
use tandem_spec::{Error, ErrorKind, Tuning};
use vm_memory::GuestMemoryMmap;

use super::cpuid::{Cpuid, has_virtualization_extensions};
use super::loader::Kernel;
use super::{acpi, entry, halt_guard, layout};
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
                 small freestanding guests work. Put scripts/with-kvm before the command to run \
                 it in an emulated host",
            ));
        }
        let cpuid = Cpuid::new(kvm)?;
        let windows = layout::pci_windows(kernel.memory, cpuid.address_bits())?;
        Ok(Self { kernel, cpuid, windows })
    }

    /// Whether the board has a PIT and a CMOS clock. Linux uses kvmclock, so they would only slow
    /// its boot.
    pub(crate) fn has_legacy_timers(&self) -> bool {
        !self.kernel.is_linux
    }

    /// New RAM, with the kernel and the ACPI tables in it.
    pub(crate) fn load(&self) -> Result<GuestMemoryMmap, Error> {
        let (ram, serial_ports) = (self.kernel.load()?, 1 + usize::from(self.kernel.has_agent));
        let has_cmos = self.has_legacy_timers();
        acpi::write_tables(&ram, self.kernel.cpus, serial_ports, has_cmos, &self.windows)?;
        Ok(ram)
    }

    /// Creates the interrupt controllers and the timer that KVM emulates. Call it before there is a vCPU.
    pub(crate) fn create_chips(
        &self,
        kvm: &Kvm,
        vm: &VmFd,
        tuning: &Tuning,
    ) -> Result<(), OsError> {
        if !tuning.idle_exits {
            let exits = KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE;
            let args = [(optional_exits(kvm) & exits).into(), 0, 0, 0];
            let cap = kvm_enable_cap { cap: KVM_CAP_X86_DISABLE_EXITS, args, ..Default::default() };
            vm.enable_cap(&cap).context("turn HLT and PAUSE exits off")?;
        }
        vm.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
        vm.create_irq_chip().context("create the interrupt controllers")?;
        if self.has_legacy_timers() {
            let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
            vm.create_pit2(pit).context("create the interval timer")?;
        }
        Ok(())
    }

    /// Creates the vCPUs. The first starts at the kernel's entry point, and the others wait for it
    /// to start them.
    pub(crate) fn create_vcpus(
        &self,
        vm: &VmFd,
        ram: &GuestMemoryMmap,
        tuning: &Tuning,
    ) -> Result<Vec<VcpuFd>, Error> {
        let (cpuid, mut vcpus) = (self.cpuid.tuned(tuning), Vec::new());
        for id in 0..self.kernel.cpus {
            let vcpu = vm.create_vcpu(id.into()).context("create a vCPU")?;
            vcpu.set_cpuid2(&cpuid.for_vcpu(id, self.kernel.cpus)?)
                .context("set a vCPU's CPUID")?;
            entry::set_msrs(&vcpu)?;
            if id == 0 {
                entry::enter(&vcpu, ram, self.kernel.entry())?;
            }
            vcpus.push(vcpu);
        }
        Ok(vcpus)
    }
}

/// The kind of KVM that this CPU allows.
pub(crate) fn virtualization() -> Virtualization {
    match has_virtualization_extensions() {
        true if halt_guard::is_emulated() => Virtualization::Emulated,
        true => Virtualization::Hardware,
        false => Virtualization::Software,
    }
}

/// Whether KVM can turn HLT exits off, so that an idle guest keeps its host CPU.
pub(crate) fn can_disable_idle_exits(kvm: &Kvm) -> bool {
    optional_exits(kvm) & KVM_X86_DISABLE_EXITS_HLT != 0
}

fn optional_exits(kvm: &Kvm) -> u32 {
    kvm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).try_into().unwrap_or(0)
}

//! Sets up a VM for a given kernel on this host: its interrupt controllers and its vCPUs.

use std::io;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_CAP_X86_DISABLE_EXITS, KVM_PMU_CAP_DISABLE,
    KVM_X86_DISABLE_EXITS_HLT, KVM_X86_DISABLE_EXITS_PAUSE, kvm_enable_cap,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tandem_devices::pci::Windows;
use tandem_devices::ram::Ram;
use tandem_os::{Context, OsError};
use tandem_spec::{Error, ErrorKind, Tuning};

use super::cpuid::Cpuid;
use super::host::{optional_exits, virtualization};
use super::loader::Kernel;
use super::{entry, layout};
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
    enable(vm, KVM_CAP_SPLIT_IRQCHIP, layout::LEGACY_LINES)
        .context("create the interrupt controllers")
}

fn enable(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap { cap, args: [argument.into(), 0, 0, 0], ..Default::default() })
}

//! All that is particular to x86.

mod acpi;
mod board;
mod boot;
mod cpuid;
mod exits;
pub(crate) mod halt_guard;
pub(crate) mod idle_exits;
mod layout;
mod registers;

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::{Kvm, VcpuFd};
use tandem_devices::pci::Windows;
use tandem_os::Context;
use vm_memory::GuestMemoryMmap;

pub(crate) use board::{LEGACY_LINES, legacy_routes, refine};
pub(crate) use boot::module_files;
pub(crate) use cpuid::{Cpuid, has_virtualization_extensions};
pub(crate) use exits::{cannot_run, hold, serve_ports};

use crate::kvm::vm::Vm;
use crate::{Config, Error, Tuning, Virtualization};

/// RAM with a kernel in it. Making one needs no KVM.
pub(crate) struct Guest {
    pub(crate) ram: GuestMemoryMmap,
    pub(crate) is_linux: bool,
    memory: u64,
    cpus: u8,
    entry: registers::Entry,
}

impl Guest {
    pub(crate) fn load(config: &Config) -> Result<Self, Error> {
        boot::load(config)
    }

    /// Linux would crawl for minutes before it met an instruction that stops it.
    pub(crate) fn check_host(&self) -> Result<(), Error> {
        if self.is_linux && Virtualization::of_this_cpu() == Virtualization::Software {
            return Err(Error::Kvm(
                "this host's KVM cannot run Linux: the CPU offers neither VT-x nor AMD-V, so only \
                 small freestanding guests work. Put scripts/with-kvm before the command to run \
                 it in an emulated host"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Writes the tables that tell of the machine, and returns its PCI windows.
    pub(crate) fn describe(&self, cpuid: &Cpuid, serial_ports: usize) -> Result<Windows, Error> {
        let windows = layout::pci_windows(self.memory, cpuid.address_bits())?;
        acpi::write_tables(&self.ram, self.cpus, serial_ports, !self.is_linux, &windows)?;
        Ok(windows)
    }

    /// Gives `vm` its interrupt controllers, and vCPUs that are ready to run. Map its memory first:
    /// for some milliseconds after this, KVM makes a new mapping wait.
    pub(crate) fn prepare(
        &self,
        kvm: &Kvm,
        vm: &Vm,
        mut cpuid: Cpuid,
        tuning: &Tuning,
    ) -> Result<Vec<VcpuFd>, Error> {
        cpuid.tune(tuning);
        if !tuning.idle_exits {
            idle_exits::disable(kvm, vm)?;
        }
        vm.fd.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
        vm.fd.create_irq_chip().context("create the interrupt controllers")?;
        // Linux has kvmclock, and would only pay for the timer's set-up.
        if !self.is_linux {
            let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
            vm.fd.create_pit2(pit).context("create the interval timer")?;
            vm.install_routes(&Default::default())?;
        }
        let mut vcpus = Vec::new();
        for id in 0..self.cpus {
            let vcpu = vm.fd.create_vcpu(id.into()).context("create a vCPU")?;
            vcpu.set_cpuid2(&cpuid.for_vcpu(id, self.cpus)?).context("set a vCPU's CPUID")?;
            registers::set_msrs(&vcpu)?;
            if id == 0 {
                registers::enter(&vcpu, &self.ram, self.entry)?;
            }
            vcpus.push(vcpu);
        }
        Ok(vcpus)
    }
}

/// Writes one of the structures that `layout` has made room for.
fn put(ram: &GuestMemoryMmap, address: u64, bytes: &[u8]) -> Result<(), Error> {
    use vm_memory::{Bytes, GuestAddress};
    ram.write_slice(bytes, GuestAddress(address)).map_err(|error| Error::Failed(error.into()))
}

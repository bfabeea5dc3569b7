//! What this host's KVM can do.

use kvm_bindings::KVM_CAP_HALT_POLL;
use kvm_ioctls::{Cap, Kvm};
use tandem_devices::host::Doing;
use tandem_link::Signal;

use crate::{Error, x86};

/// How KVM runs guest code here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Virtualization {
    /// On VT-x or AMD-V.
    Hardware,
    /// On QEMU's emulation of AMD-V.
    Emulated,
    /// By interpreting the guest's kernel mode, which Linux does not survive.
    Software,
}

impl Virtualization {
    /// Makes a VM with one vCPU to be sure that KVM works.
    pub fn probe() -> Result<Self, Error> {
        let vm = super::open_device()?.create_vm().doing("create a VM")?;
        vm.create_vcpu(0).doing("create a vCPU")?;
        Ok(Self::of_this_cpu())
    }

    pub(crate) fn of_this_cpu() -> Self {
        match x86::has_virtualization_extensions() {
            true if x86::halt_guard::is_emulated() => Self::Emulated,
            true => Self::Hardware,
            false => Self::Software,
        }
    }
}

/// Something that Tandem uses.
#[derive(Clone, Debug)]
pub struct Capability {
    /// What it is called.
    pub name: &'static str,
    /// Whether this host has it.
    pub present: bool,
    /// Whether no guest starts without it.
    pub required: bool,
    /// What to do where it is missing.
    pub remedy: &'static str,
}

/// All that Tandem looks for, and whether it is here.
pub fn capabilities() -> Result<Vec<Capability>, Error> {
    Ok(probe(&super::open_device()?))
}

pub(super) fn probe(kvm: &Kvm) -> Vec<Capability> {
    let remedy = "use Linux 5.12 or later with its in-tree KVM, or run under scripts/with-kvm";
    let required = |name, present| Capability { name, present, required: true, remedy };
    let optional = |name, present, remedy| Capability { name, present, required: false, remedy };
    let has = |cap| kvm.check_extension(cap);
    vec![
        required("KVM_CAP_USER_MEMORY", has(Cap::UserMemory)),
        required("KVM_CAP_IRQCHIP", has(Cap::Irqchip)),
        required("KVM_CAP_IRQ_ROUTING", has(Cap::IrqRouting)),
        required("KVM_CAP_SIGNAL_MSI", has(Cap::SignalMsi)),
        required("KVM_CAP_IRQFD", has(Cap::Irqfd)),
        required("KVM_CAP_IOEVENTFD", has(Cap::Ioeventfd)),
        required("KVM_CAP_IOEVENTFD_NO_LENGTH", has(Cap::IoeventfdNoLength)),
        required("eventfd reads with RWF_NOWAIT", Signal::host_is_supported()),
        optional(
            "KVM_CAP_TSC_DEADLINE_TIMER",
            has(Cap::TscDeadlineTimer),
            "Linux guests have no timer without it; run them under scripts/with-kvm",
        ),
        optional(
            "KVM_CAP_HALT_POLL",
            kvm.check_extension_raw(KVM_CAP_HALT_POLL.into()) > 0,
            "only --host-halt-poll needs it",
        ),
        optional(
            "KVM_CAP_X86_DISABLE_EXITS",
            x86::idle_exits::can_disable(kvm),
            "only --idle-exits off needs it",
        ),
        optional(
            "Landlock",
            tandem_sandbox::kernel_has_landlock(),
            "the sandbox confines system calls, but not files; boot with landlock in lsm=",
        ),
    ]
}

//! Lets a guest keep its CPU through HLT and PAUSE.

use kvm_bindings::{
    KVM_CAP_X86_DISABLE_EXITS, KVM_X86_DISABLE_EXITS_HLT, KVM_X86_DISABLE_EXITS_PAUSE,
};
use kvm_ioctls::Kvm;
use tandem_devices::host::Result;
use tandem_os::Context;

use crate::kvm::vm::Vm;

fn optional_exits(kvm: &Kvm) -> u32 {
    kvm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).try_into().unwrap_or(0)
}

pub(crate) fn can_disable(kvm: &Kvm) -> bool {
    optional_exits(kvm) & KVM_X86_DISABLE_EXITS_HLT != 0
}

/// Call before there is a vCPU.
pub(super) fn disable(kvm: &Kvm, vm: &Vm) -> Result {
    let exits = optional_exits(kvm) & (KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE);
    vm.enable(KVM_CAP_X86_DISABLE_EXITS, exits).context("turn HLT and PAUSE exits off")
}

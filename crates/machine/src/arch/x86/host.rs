//! What this host's CPU and its KVM offer.

use std::sync::LazyLock;

use kvm_bindings::{KVM_CAP_X86_DISABLE_EXITS, KVM_CAP_X86_GUEST_MODE, KVM_X86_DISABLE_EXITS_HLT};
use kvm_ioctls::Kvm;

use super::cpuid::has_virtualization_extensions;
use super::halt_guard;
use crate::virtualization::Virtualization;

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

/// Whether KVM always expedites the wait in an irqfd's detach. That came in Linux 6.11, as did this capability.
pub(crate) fn expedites_detaches(kvm: &Kvm) -> bool {
    kvm.check_extension_raw(KVM_CAP_X86_GUEST_MODE.into()) > 0
}

/// The exits that KVM can turn off.
pub(super) fn optional_exits(kvm: &Kvm) -> u32 {
    kvm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).try_into().unwrap_or(0)
}

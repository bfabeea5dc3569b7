//! Works around a bug in QEMU's emulated AMD-V, which is the CPU of the emulated host.
//!
//! It forgets the interrupt shadow of `sti` across an exit. Once in about 100,000 waits, a guest
//! therefore takes its interrupt just before the `hlt` that was to wait for it, and sleeps on.
//! Guests check why they woke, so waking them now and then bounds that stall and harms nothing.

use std::arch::x86_64::__cpuid;
use std::time::Duration;

use kvm_bindings::{KVM_MP_STATE_HALTED, KVM_MP_STATE_RUNNABLE, kvm_mp_state};
use kvm_ioctls::VcpuFd;
use tandem_devices::host::Result;
use tandem_os::Context;

/// The interrupt flag in RFLAGS.
pub(super) const INTERRUPTS_ON: u64 = 1 << 9;

/// How often to call [`wake`], or `None` on a CPU that does not have the bug.
pub(crate) fn wake_period() -> Option<Duration> {
    is_emulated().then_some(Duration::from_millis(200))
}

pub(super) fn is_emulated() -> bool {
    let hypervisor = __cpuid(0x4000_0000);
    [hypervisor.ebx, hypervisor.ecx, hypervisor.edx].map(u32::to_le_bytes).as_flattened()
        == b"TCGTCGTCGTCG"
}

/// Wakes a vCPU that is halted with interrupts enabled. One that halted with them off stays halted.
pub(crate) fn wake(vcpu: &VcpuFd) -> Result {
    let action = "wake a vCPU";
    if vcpu.get_mp_state().context(action)?.mp_state == KVM_MP_STATE_HALTED
        && vcpu.get_regs().context(action)?.rflags & INTERRUPTS_ON != 0
    {
        vcpu.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_RUNNABLE }).context(action)?;
    }
    Ok(())
}

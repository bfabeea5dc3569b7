//! Breakpoints, single steps and the debug registers.

use kvm_bindings::{
    KVM_CAP_SET_GUEST_DEBUG2, KVM_EXIT_IO, KVM_EXIT_IO_IN, KVM_GUESTDBG_BLOCKIRQ,
    KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, KVM_GUESTDBG_USE_HW_BP, kvm_debug_exit_arch,
    kvm_guest_debug, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use nix::libc::EINTR;
use tandem_devices::host::Result;
use tandem_os::Context;
use vm_memory::{MmapRegion, VolatileMemory};

use super::host::virtualization;
use super::layout;
use super::registers::Registers;
use crate::debug::{DebugSupport, Motion, Stop, Trigger, Watch};
use crate::virtualization::Virtualization;

/// `in al, dx`. Several hosts give `int3` to the guest, but this always exits: it is as short, and
/// KVM serves no read of a port itself. It works in user mode only where that may use ports.
pub const BREAKPOINT: u8 = 0xec;

/// If the vCPU has just exited to read one byte from a port, returns the physical address of that
/// instruction, and the registers from before it.
pub(crate) fn port_read(vcpu: &mut VcpuFd) -> Result<Option<(u64, Registers)>> {
    let run = vcpu.get_kvm_run();
    if run.exit_reason != KVM_EXIT_IO {
        return Ok(None);
    }
    // SAFETY: the exit reason says that this member of the union is the one in use.
    let io = unsafe { run.__bindgen_anon_1.io };
    if (u32::from(io.direction), io.size) != (KVM_EXIT_IO_IN, 1) {
        return Ok(None);
    }
    let registers = Registers::read(vcpu)?;
    let place = vcpu.translate_gva(registers.pc()).context("find a breakpoint")?;
    Ok(Some((place.physical_address, registers)))
}

pub(crate) fn set_debug(kvm: &Kvm, vcpu: &VcpuFd, motion: Motion, watches: &[Watch]) -> Result {
    let mut debug = kvm_guest_debug::default();
    if motion == Motion::Step {
        // Otherwise most steps would end in the timer's handler. Linux has this flag from 5.15 on.
        let known = kvm.check_extension_raw(KVM_CAP_SET_GUEST_DEBUG2.into()).cast_unsigned();
        debug.control |=
            KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | known & KVM_GUESTDBG_BLOCKIRQ;
    }
    for (index, watch) in watches.iter().enumerate() {
        let trigger = match watch.trigger {
            Trigger::Execute => 0,
            Trigger::Write => 1,
            Trigger::Access => 3,
        };
        let length = if watch.length == 8 { 2 } else { u64::from(watch.length) - 1 };
        debug.control |= KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP;
        debug.arch.debugreg[index] = watch.address;
        debug.arch.debugreg[7] |= 2 << (2 * index) | (length << 2 | trigger) << (16 + 4 * index);
    }
    vcpu.set_guest_debug(&debug).context("set a vCPU up for debugging")
}

/// The reason for a KVM_EXIT_DEBUG.
pub(crate) fn debug_stop(exit: &kvm_debug_exit_arch, watches: &[Watch]) -> Stop {
    let fired = watches.iter().enumerate().find(|(index, _)| exit.dr6 >> index & 1 != 0);
    fired.map_or(Stop::Stepped, |(_, watch)| Stop::Watched(*watch))
}

/// A host that lacks a feature accepts it all the same, so each is tried out.
pub(crate) fn debug_support(kvm: &Kvm) -> Result<DebugSupport> {
    Ok(DebugSupport {
        // A software KVM steps only in its interpreter, and user mode runs outside that.
        steps_user_mode: virtualization() != Virtualization::Software,
        has_breakpoint_registers: fires(kvm, 1, Trigger::Execute)?,
        has_watchpoints: fires(kvm, 0x800, Trigger::Write)?,
    })
}

/// Whether a debug register stops a guest of three instructions.
fn fires(kvm: &Kvm, address: u64, trigger: Trigger) -> Result<bool> {
    /// `nop; mov [0x800], al; out 0, al`, in real mode.
    const CODE: &[u8] = b"\x90\xa2\x00\x08\xe6\x00";
    let action = "try a debug register out";
    let page = MmapRegion::<()>::new(4096).map_err(std::io::Error::other).context(action)?;
    page.as_volatile_slice().copy_from(CODE);
    let vm = kvm.create_vm().context(action)?;
    vm.set_tss_address(layout::KVM_TSS).context(action)?;
    let region = kvm_userspace_memory_region {
        memory_size: 4096,
        userspace_addr: page.as_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: `page` holds no Rust value, and is dropped after the VM and its vCPU.
    unsafe { vm.set_user_memory_region(region) }.context(action)?;
    let mut vcpu = vm.create_vcpu(0).context(action)?;
    let mut registers = Registers::read(&vcpu)?;
    (registers.general.rip, registers.special.cs.base, registers.special.cs.selector) = (0, 0, 0);
    registers.write(&vcpu)?;
    set_debug(kvm, &vcpu, Motion::Continue, &[Watch { address, length: 1, trigger }])?;
    loop {
        match vcpu.run() {
            Err(error) if error.errno() == EINTR => {}
            exit => return Ok(matches!(exit.context(action)?, VcpuExit::Debug(_))),
        }
    }
}

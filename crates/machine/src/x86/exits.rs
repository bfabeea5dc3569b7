//! The exits that need more of the vCPU than `VcpuExit` carries.

use kvm_bindings::{KVM_EXIT_IO, KVM_EXIT_IO_IN, kvm_run};
use kvm_ioctls::VcpuFd;
use tandem_devices::bus::{Bus, Space};
use tandem_devices::host::Result;
use tandem_os::Context;

use crate::kvm::vcpu::Registers;
use crate::{Error, Virtualization};

/// Serves the port access that `vcpu` has just left for, element by element if it is a string.
pub(crate) fn serve_ports(vcpu: &mut VcpuFd, bus: &Bus) -> Result {
    let run = vcpu.get_kvm_run();
    if run.exit_reason != KVM_EXIT_IO {
        return Ok(());
    }
    // SAFETY: the exit reason says that this member of the union is the one in use.
    let io = unsafe { run.__bindgen_anon_1.io };
    let (width, offset) = (usize::from(io.size), usize::try_from(io.data_offset).unwrap_or(0));
    // SAFETY: KVM put `count` elements at `data_offset` of the mapping that begins with `run`,
    // and leaves them alone until the vCPU runs again, which the borrow of `vcpu` rules out.
    let data = unsafe {
        let start = std::ptr::from_mut::<kvm_run>(run).cast::<u8>().add(offset);
        std::slice::from_raw_parts_mut(start, width * io.count as usize)
    };
    for element in data.chunks_mut(width.max(1)) {
        if u32::from(io.direction) == KVM_EXIT_IO_IN {
            bus.read(Space::Ports, io.port.into(), element)?;
        } else {
            bus.write(Space::Ports, io.port.into(), element)?;
        }
    }
    Ok(())
}

/// Says where the guest was when KVM gave up for the reason `why`, and what to do.
pub(crate) fn cannot_run(vcpu: &VcpuFd, why: &str) -> Error {
    let place = vcpu.get_regs().map(|regs| format!(" at rip {:#x}", regs.rip)).unwrap_or_default();
    let advice = match Virtualization::of_this_cpu() {
        Virtualization::Software => {
            "This host's KVM interprets the guest's kernel mode and lacks many instructions; put \
             scripts/with-kvm before the command to run it in an emulated host"
        }
        Virtualization::Hardware | Virtualization::Emulated => {
            "The guest may have jumped out of its memory, or used an unusual instruction on a \
             device; TANDEM_EMULATE=1 scripts/with-kvm runs it on another KVM"
        }
    };
    Error::Kvm(format!("KVM stopped the guest{place}: {why}. {advice}"))
}

/// Prepares `vcpu` for a pause, and returns its registers.
pub(crate) fn hold(vcpu: &VcpuFd) -> Result<Registers> {
    // Keeps Linux from reporting the pause as a lock-up. It fails for a guest without kvmclock.
    let _ = vcpu.kvmclock_ctrl();
    let action = "read a vCPU's registers";
    let (regs, sregs) = (vcpu.get_regs().context(action)?, vcpu.get_sregs().context(action)?);
    macro_rules! named {
        ($($from:ident: $($name:ident)*;)*) => { vec![$($((stringify!($name), $from.$name),)*)*] };
    }
    Ok(named! {
        regs: rip rflags rax rbx rcx rdx rsi rdi rsp rbp r8 r9 r10 r11 r12 r13 r14 r15;
        sregs: cr0 cr2 cr3 cr4 efer;
    })
}

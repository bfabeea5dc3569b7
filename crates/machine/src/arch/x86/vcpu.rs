//! What a vCPU's thread does that is particular to x86.

use std::sync::Arc;

use kvm_bindings::{KVM_EXIT_IO, KVM_EXIT_IO_IN, KVMIO, kvm_interrupt, kvm_run};
use kvm_ioctls::VcpuFd;
use nix::errno::Errno;
use tandem_devices::bus::Bus;
use tandem_devices::host::{Result, Space};
use tandem_devices::pc::Chipset;
use tandem_os::Context;
use tandem_spec::{Error, ErrorKind};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use super::host::virtualization;
use super::registers::Registers;
use crate::virtualization::Virtualization;

// kvm-ioctls has no call for it.
ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);

/// What a vCPU is connected to.
#[derive(Clone)]
pub(crate) struct VcpuDevices {
    pub(crate) bus: Arc<Bus>,
    pub(super) chipset: Arc<Chipset>,
}

impl VcpuDevices {
    /// Handles a KVM_EXIT_IO. A string instruction is handled one element at a time.
    pub(crate) fn serve_ports(&self, vcpu: &mut VcpuFd) -> Result {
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
                self.bus.read(Space::Ports, io.port.into(), element)?;
            } else {
                self.bus.write(Space::Ports, io.port.into(), element)?;
            }
        }
        Ok(())
    }

    /// Call before the boot CPU enters the guest. If the PIC has an interrupt, the CPU takes it now,
    /// or KVM_RUN returns as soon as it can. Returns whether KVM has queued one.
    pub(crate) fn offer_interrupt(&self, vcpu: &mut VcpuFd) -> Result<bool> {
        let is_ready = vcpu.get_kvm_run().ready_for_interrupt_injection != 0;
        let is_due = is_ready && self.chipset.pic_has_interrupt();
        let vector = is_due.then(|| self.chipset.acknowledge()).flatten();
        if let Some(vector) = vector {
            let interrupt = kvm_interrupt { irq: vector.into() };
            // SAFETY: the request takes this structure, and only reads it.
            Errno::result(unsafe { ioctl_with_ref(vcpu, KVM_INTERRUPT(), &interrupt) })
                .context("interrupt a vCPU")?;
            // KVM holds one vector at a time, and updates this flag only when the vCPU has run.
            vcpu.get_kvm_run().ready_for_interrupt_injection = 0;
        }
        vcpu.get_kvm_run().request_interrupt_window = self.chipset.pic_has_interrupt().into();
        Ok(vector.is_some())
    }

    pub(crate) fn end_of_interrupt(&self, vector: u8) {
        self.chipset.end_of_interrupt(vector);
    }
}

/// False if the guest has surely taken the vector that [`VcpuDevices::offer_interrupt`] has queued.
pub(crate) fn may_hold_interrupt(vcpu: &mut VcpuFd) -> bool {
    let run = vcpu.get_kvm_run();
    run.if_flag != 0 && run.ready_for_interrupt_injection == 0
}

/// The error for a guest that KVM stopped for the reason `why`, with its `rip` and advice.
pub(crate) fn cannot_run(vcpu: &VcpuFd, why: &str) -> Error {
    let place = vcpu.get_regs().map(|regs| format!(" at rip {:#x}", regs.rip)).unwrap_or_default();
    let advice = match virtualization() {
        Virtualization::Software => {
            "This host's KVM interprets the guest's kernel mode and lacks many instructions; --emulate \
             runs it in an emulated host"
        }
        Virtualization::Hardware | Virtualization::Emulated => {
            "The guest may have jumped out of its memory, or used an unusual instruction on a \
             device; --emulate runs it on another KVM"
        }
    };
    Error::new(ErrorKind::Kvm, format!("KVM stopped the guest{place}: {why}. {advice}"))
}

/// The rate of the vCPU's time-stamp counter, or 0 if KVM does not know it.
pub(crate) fn tsc_khz(vcpu: &VcpuFd) -> u32 {
    vcpu.get_tsc_khz().unwrap_or(0)
}

/// Tells the guest that it is being paused, so that Linux does not report a lock-up afterwards.
pub(crate) fn announce_pause(vcpu: &VcpuFd) {
    // It fails for a guest that does not use kvmclock.
    let _ = vcpu.kvmclock_ctrl();
}

/// The registers at an exit for a device, with `rip` inside the instruction that made the access.
pub(crate) fn registers_at_access(vcpu: &mut VcpuFd) -> Option<Registers> {
    let (mut registers, run) = (Registers::read(vcpu).ok()?, vcpu.get_kvm_run());
    // SAFETY: each member of the union is plain numbers, and the exit reason says which is in use.
    let (io, mmio) = unsafe { (run.__bindgen_anon_1.io, run.__bindgen_anon_1.mmio) };
    // KVM's emulator has finished a write before it exits. Hardware leaves ports to it only for strings.
    let is_past = match run.exit_reason {
        KVM_EXIT_IO => {
            u32::from(io.direction) != KVM_EXIT_IO_IN
                && virtualization() == Virtualization::Software
        }
        _ => mmio.is_write != 0,
    };
    registers.general.rip = registers.general.rip.wrapping_sub(is_past.into());
    Some(registers)
}

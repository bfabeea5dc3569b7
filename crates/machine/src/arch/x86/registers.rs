//! Reading and writing a vCPU's registers and its time-stamp counter.

use std::io;

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_sregs};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use tandem_devices::host::Result;
use tandem_os::Context;

use super::halt_guard::{self, INTERRUPTS_ON};

/// The MSR of the time-stamp counter.
pub(super) const TSC: u32 = 0x10;
/// The bit in a task state segment's type that marks it as in use.
const BUSY: u8 = 2;

/// The general, segment and control registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registers {
    /// The general-purpose registers, the instruction pointer and the flags.
    pub general: kvm_regs,
    /// Segments, descriptor tables and control registers.
    pub special: kvm_sregs,
}

impl Registers {
    /// The general and control registers by name, such as `"rip"`.
    pub fn named(&self) -> Vec<(&'static str, u64)> {
        macro_rules! named {
            ($($from:ident: $($name:ident)*;)*) => { vec![$($((stringify!($name), self.$from.$name),)*)*] };
        }
        named! {
            general: rip rflags rax rbx rcx rdx rsi rdi rsp rbp r8 r9 r10 r11 r12 r13 r14 r15;
            special: cr0 cr2 cr3 cr4 efer;
        }
    }

    /// Whether the vCPU takes maskable interrupts.
    pub fn has_interrupts_on(&self) -> bool {
        self.general.rflags & INTERRUPTS_ON != 0
    }

    /// Whether the vCPU runs 64-bit code.
    pub fn is_64_bit(&self) -> bool {
        const LONG_MODE_ACTIVE: u64 = 1 << 10;
        self.special.efer & LONG_MODE_ACTIVE != 0 && self.special.cs.l != 0
    }

    /// The virtual address of the next instruction.
    pub fn pc(&self) -> u64 {
        let Self { general, special } = self;
        if self.is_64_bit() { general.rip } else { special.cs.base.wrapping_add(general.rip) }
    }

    pub(crate) fn read(vcpu: &VcpuFd) -> Result<Self> {
        let action = "read a vCPU's registers";
        Ok(Self {
            general: vcpu.get_regs().context(action)?,
            special: vcpu.get_sregs().context(action)?,
        })
    }

    pub(crate) fn write(&self, vcpu: &VcpuFd) -> Result {
        let action = "write a vCPU's registers";
        vcpu.set_regs(&self.general).context(action)?;
        // Writing these makes KVM load each segment anew, which a debugger's small change must not.
        if vcpu.get_sregs().context(action)? != self.special {
            set_special(vcpu, self.special).context(action)?;
        }
        Ok(())
    }
}

pub(super) fn set_special(vcpu: &VcpuFd, mut special: kvm_sregs) -> io::Result<()> {
    // KVM reports the task register as busy, as the architecture has it. QEMU's CPU keeps it as not
    // busy, and otherwise fails at the next interrupt from user mode.
    if halt_guard::is_emulated() {
        special.tr.type_ &= !BUSY;
    }
    Ok(vcpu.set_sregs(&special)?)
}

pub(crate) fn set_tsc(vcpu: &VcpuFd, value: u64) -> Result {
    vcpu.set_msrs(&tsc_request(value)?).map(drop).context("set a vCPU's clock")
}

pub(super) fn tsc_request(data: u64) -> Result<Msrs> {
    let entry = kvm_msr_entry { index: TSC, data, ..Default::default() };
    Msrs::from_entries(&[entry]).map_err(io::Error::other).context("name an MSR")
}

//! CPU exceptions, as far as they can be recovered after a crash.

use std::fmt;

use tandem_machine::{Activity, Registers, VcpuView};

use crate::image::Image;
use crate::paging::{AddressSpace, PAGE};

const PAGE_FAULT: u64 = 14;
const INVALID_OPCODE: u64 = 6;
/// The words of the kits' record: the vector, the error code, rip, rsp, the address and 15 registers.
const RECORD_WORDS: usize = 20;

/// An exception.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    vector: u64,
    error_code: Option<u64>,
    /// For a page fault.
    address: u64,
    /// The registers at the faulting instruction.
    pub registers: Registers,
}

impl Fault {
    /// The one that a firmware kit has recorded. `now` are the registers of its handler.
    pub fn recorded(image: &Image, space: &AddressSpace, now: &Registers) -> Option<Self> {
        let (address, size) = image.variable("last_fault").or(image.variable("LAST_FAULT"))?;
        let mut words = [[0; 8]; RECORD_WORDS];
        if size != 8 * RECORD_WORDS as u64
            || space.read(address, words.as_flattened_mut()) as u64 != size
        {
            return None;
        }
        let (mut registers, [vector, error_code, rip, rsp, address, others @ ..]) =
            (*now, words.map(u64::from_le_bytes));
        let it = &mut registers.general;
        (it.rip, it.rsp) = (rip, rsp);
        [
            it.rax, it.rbx, it.rcx, it.rdx, it.rsi, it.rdi, it.rbp, it.r8, it.r9, it.r10, it.r11,
            it.r12, it.r13, it.r14, it.r15,
        ] = others;
        (vector != 0 || rip != 0).then_some(Self {
            vector,
            error_code: Some(error_code),
            address,
            registers,
        })
    }

    /// The one that a triple fault began with, if the registers show it. The CPU keeps no vector.
    pub(crate) fn guessed(space: &AddressSpace, registers: &Registers) -> Option<Self> {
        const UD2: u64 = 0x0b0f;
        let is_mapped = |address| space.translate(address).is_some();
        let address = registers.special.cr2;
        // CR2 starts as 0, so that value tells of a fault only if the instruction is a jump there.
        let vector = match space.number(registers.pc(), 2) {
            Some(UD2) => INVALID_OPCODE,
            _ if !is_mapped(address) && (address != 0 || registers.pc() == 0) => PAGE_FAULT,
            _ => return None,
        };
        Some(Self { vector, error_code: None, address, registers: *registers })
    }

    fn describe_page_fault(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { address, registers, .. } = *self;
        let access = match self.error_code {
            _ if address == registers.pc() => "a jump to",
            Some(code) if code & 2 != 0 => "a write to",
            Some(_) => "a read of",
            None => "an access to",
        };
        write!(f, "page fault at {access} {address:#x}")?;
        if address < PAGE {
            f.write_str(", a null pointer")
        } else if address.abs_diff(registers.general.rsp) < PAGE {
            f.write_str(", a stack overflow")
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.vector {
            0 => f.write_str("division error"),
            3 => f.write_str("breakpoint instruction"),
            INVALID_OPCODE => f.write_str("invalid opcode"),
            8 => f.write_str("double fault"),
            13 => f.write_str("general protection fault"),
            PAGE_FAULT => self.describe_page_fault(f),
            other => write!(f, "exception {other}"),
        }
    }
}

/// Whether KVM has reset this vCPU, as it does on AMD-V before it reports a triple fault.
pub fn was_reset_by_kvm(view: &VcpuView) -> bool {
    const RESET_VECTOR: u64 = 0xffff_fff0;
    let is_real_mode = view.registers.special.cr0 & 1 == 0;
    view.activity != Activity::NotStarted && is_real_mode && view.registers.pc() == RESET_VECTOR
}

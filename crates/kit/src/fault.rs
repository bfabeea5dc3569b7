//! CPU exceptions. The kit records the first, prints it, and ends the guest as a crash.

use crate::console::println;
use crate::cpu::out8;
use crate::verdict::power_off;

const PAGE_FAULT: u64 = 14;
const PVPANIC_PORT: u16 = 0x505;

/// An exception. Tandem reads it for its post-mortem, and a debugger finds it as `LAST_FAULT`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fault {
    /// The exception's number.
    pub vector: u64,
    /// 0 for an exception that has none.
    pub error_code: u64,
    /// The instruction.
    pub rip: u64,
    /// The stack pointer.
    pub rsp: u64,
    /// For a page fault, the address that was accessed.
    pub address: u64,
    /// rax, rbx, rcx, rdx, rsi, rdi, rbp, and r8 to r15.
    pub registers: [u64; 15],
}

#[unsafe(no_mangle)]
static mut LAST_FAULT: Fault =
    Fault { vector: 0, error_code: 0, rip: 0, rsp: 0, address: 0, registers: [0; 15] };

/// start.s comes here when it has filled the record in.
#[unsafe(no_mangle)]
extern "C" fn tandem_report_fault() -> ! {
    // SAFETY: there is one CPU, and the handler that writes the record has returned.
    let Fault { vector, error_code, rip, address, .. } =
        unsafe { (&raw const LAST_FAULT).read_volatile() };
    let name = match vector {
        0 => "division error",
        6 => "invalid opcode",
        13 => "protection fault",
        PAGE_FAULT => "page fault",
        _ => "exception",
    };
    let fault = format_args!(
        "FAULT: {name} at rip {rip:#x}, vector {vector:#x}, error code {error_code:#x}"
    );
    match vector {
        PAGE_FAULT => println!("{fault}, address {address:#x}"),
        _ => println!("{fault}"),
    }
    out8(PVPANIC_PORT, 1);
    power_off()
}

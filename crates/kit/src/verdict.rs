//! The ways in which firmware ends.

use core::fmt::Display;

use crate::console::println;
use crate::cpu::out8;

const DEBUG_EXIT_PORT: u16 = 0xf4;
const ACPI_SLEEP_PORT: u16 = 0x600;
const ACPI_SLEEP_OFF: u8 = 0x34;

/// Prints `PASS` and powers off, which gives the status 0.
pub fn pass() -> ! {
    println!("PASS");
    power_off()
}

/// Prints `FAIL: ` and `why`, and ends with the status 3. For a remote processor that is a crash.
/// A panic does the same.
pub fn fail(why: impl Display) -> ! {
    println!("FAIL: {why}");
    out8(DEBUG_EXIT_PORT, 1);
    power_off()
}

/// Ends with the status 0.
pub fn power_off() -> ! {
    loop {
        out8(ACPI_SLEEP_PORT, ACPI_SLEEP_OFF);
    }
}

#[panic_handler]
fn on_panic(info: &core::panic::PanicInfo) -> ! {
    fail(info)
}

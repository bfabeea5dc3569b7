//! The runtime of firmware that runs under Tandem. `tandem new rust DIR` writes a project around it.
//!
//! The firmware runs in user mode, with all ports and the first 4 GiB of memory open to it. The
//! host target's `core` uses SSE and the red zone, and both are safe only there. Interrupts are
//! taken only inside [`interrupts::sleep_until`], so no firmware code ever races with a handler.

// `cargo test --lib` would link it with the standard library, whose symbols it also defines.
#![cfg(not(test))]
#![no_std]

// A module imports only from those that are listed after it.
mod queue;
pub mod rpmsg;

pub mod mailbox;

pub mod fault;
pub mod interrupts;
pub mod pci;

pub mod timer;
mod verdict;

pub mod console;
mod cpu;

pub use queue::QueuePlatform;
pub use tandem_queue;
pub use verdict::{fail, pass, power_off};

core::arch::global_asm!(include_str!("start.s"), options(att_syntax));
core::arch::global_asm!(include_str!("libc.s"), options(att_syntax));

/// Names the firmware's `fn()`. When that returns, the guest powers off.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        extern "C" fn tandem_main() -> ! {
            $main();
            $crate::power_off()
        }
    };
}

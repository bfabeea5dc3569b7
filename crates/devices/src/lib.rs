//! The devices that a guest sees. They reach the world through the traits of [`host`] alone, so
//! they run without a hypervisor.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
#[cfg(any(test, feature = "fake"))]
pub mod fake;
pub mod ivshmem;
pub mod mailbox;
pub mod virtio;

pub mod pc;
pub mod pci;
pub mod power;
pub mod serial;

pub mod bus;
mod delay_line;
mod delivery;
pub mod lifecycle;

pub mod host;
pub mod observer;
pub mod ram;
pub mod stream;
pub mod unanswered;

pub use delivery::receives_through_event_loop;

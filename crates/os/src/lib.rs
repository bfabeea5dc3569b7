//! What every other part of Tandem needs from Linux: an eventfd used as a flag, threads that can be
//! stopped, and errors that name the step that failed.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod worker;

mod flag;

mod error;
mod poll;

pub use error::{Context, OsError};
pub use flag::EventFlag;
pub use poll::{await_readable, poll_until};
pub use tandem_sandbox::Role;
pub use worker::Worker;

//! A stub that lets gdb debug one processor: a guest, or a remote processor.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it.
mod server;

mod session;

mod target;

mod processor;

mod breakpoints;
mod debuggee;
mod listener;
mod registers;

pub use debuggee::{Debuggee, Setup};
pub use listener::Listener;
pub use server::serve;

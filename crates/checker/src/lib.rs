//! Follows what a guest does at one end of a link, and finds the mistakes that hardware forgives.
//!
//! Nothing here knows of threads or vCPUs. The steps and the shared memory are untrusted.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it.
mod corruption;
mod registers;

mod rings;

mod services;
mod table;

mod vring;

mod mistake;

pub use mistake::Mistake;
pub use registers::RegisterChecker;
pub use rings::Rings;

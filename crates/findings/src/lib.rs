//! Finds a kernel's reports and test results in its log.
//!
//! Nothing here knows of threads, clocks or guests: [`Findings`] is fed bytes, and keeps what it
//! finds in them. All of that input is untrusted, so all that is kept has a limit.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it.
mod kernel;

mod ledger;

mod kmsg;
mod report;
mod tap;

mod lines;
mod text;

pub use kernel::{Findings, Source};
pub use kmsg::console_text;
pub use ledger::Ledger;
pub use lines::{LineSplitter, QUIET};
pub use tap::TapParser;

#[cfg(test)]
mod tests;

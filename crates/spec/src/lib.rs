//! The plain data that describes a system, and how it ended.
//!
//! Each setting is one field here. The command line, the system file and the library's builders
//! all fill in that field, and the code that acts on the setting reads it from there.
//!
//! This crate is internal to `tandem-vmm`, which exports the part of it that is stable.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod system;

mod guest;

mod fault;
mod outcome;
mod remoteproc;

mod finding;
mod link;
mod tuning;

mod error;
mod gdb;
mod mode;
mod share;
mod size;
pub mod values;
mod variable;

pub use error::{Error, ErrorKind};
pub use fault::{Fault, FaultAction, FaultEvent, FaultRules, FaultSpec, FaultTiming};
pub use finding::{Allow, Finding, FindingKind, FindingRules, TestResult, TestStatus};
pub use gdb::{GdbAddress, GdbSpec};
pub use guest::{Expectations, GuestSpec, OnReset};
pub use link::{
    IvshmemSpec, LinkKind, LinkSpec, MAX_VECTORS, MailboxSpec, MemoryFileSpec, SocketLinks,
};
pub use mode::Mode;
pub use outcome::{Outcome, status};
pub use remoteproc::RemoteprocSpec;
pub use share::ShareSpec;
pub use size::Size;
pub use system::{ProcessSpec, SystemSpec};
pub use tandem_queue::Side;
pub use tuning::{Tuning, TuningRequest};
pub use variable::Variable;

//! Tandem boots guests directly on KVM and links them through a PCI mailbox with MSI-X
//! interrupts and shared memory, so that a test of two machines reads like a unit test.
//!
//! ```no_run
#![doc = include_str!("../examples/linux_pair.rs")]
//! ```
//!
//! | To | Use |
//! |---|---|
//! | start a guest | [`Vm::builder`] |
//! | start two that are linked | [`Pair`] |
//! | run commands in one | [`Vm::run`], [`Share`] |
//! | talk to its console | [`Vm::wait_for`], [`Vm::type_text`] |
//! | be its peer | [`HostPeer`] |
//! | exchange messages with a program in it | [`queue`] |
//! | link across processes | [`Link::socket`] |
//! | link many guests, or QEMU | [`Ivshmem`], [`Broker`], [`IvshmemPeer`] |
//! | make it quicker | [`Builder::low_latency`], [`Builder::pin`], [`Vm::tuning`] |
//! | run a stranger's guest | [`Builder::sandbox`] |
//! | see what happened | [`Outcome`], [`Vm::stats`], [`Vm::mailboxes`], [`Trace`] |
//!
//! Every wait takes a timeout; `Duration::MAX` is none. The library never exits the process,
//! prints, or touches the terminal.
//!
//! # Signals
//!
//! Tandem sends `SIGRTMIN + 7` to its own vCPU threads to get them out of the guest. If the
//! program has no handler for that signal, starting a guest installs one that does nothing.
//! A sandbox also takes `SIGSYS`.

mod agent;
mod builder;
mod command;
mod console;
mod error;
mod event;
mod host;
mod ivshmem;
mod link;
mod monitor;
mod outcome;
mod pair;
mod peer;
pub mod queue;
mod sandbox;
mod share;
mod stop;
mod trace;
mod tuning;
mod vm;

use std::time::{Duration, Instant};

pub use builder::Builder;
pub use console::Console;
pub use error::{Error, ErrorKind};
pub use event::{CHANNELS, Event};
pub use host::{Capability, Host, Setting, Virtualization};
pub use ivshmem::{Broker, BrokerBuilder, Ivshmem, IvshmemActivity, IvshmemPeer};
pub use link::{Link, Side};
pub use outcome::Outcome;
pub use pair::{Pair, PairBuilder};
pub use peer::{Activity, HostPeer};
pub use sandbox::{Confinement, ProcessSandbox};
pub use share::Share;
pub use stop::StopToken;
pub use tandem_devices::ivshmem::IvshmemStats;
pub use tandem_devices::mailbox::{
    MailboxRegisters, MailboxState, MailboxStats, Mode, VectorState,
};
pub use tandem_machine::{MemoryStats, PageFaults, Stats, Tuning};
pub use trace::Trace;
pub use vm::{State, Vm};

/// `None` for a timeout too long to matter.
fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

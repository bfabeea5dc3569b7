//! Tandem boots guests directly on KVM and links them through a PCI mailbox with MSI-X
//! interrupts and shared memory, so that a test of two machines reads like a unit test.
//!
//! ```no_run
#![doc = include_str!("../examples/linux_pair.rs")]
//! ```
//!
//! | To | Use |
//! |---|---|
//! | start a guest | [`Guest::builder`] |
//! | build Tandem's Linux, and modules for it | [`Linux`], [`Guest::linux`] |
//! | start two that are linked | [`Pair`] |
//! | run and judge a whole system, from a builder or a file | [`System`] |
//! | boot one again | [`Guest::restart`], [`Builder::on_reset`] |
//! | run commands in one | [`Guest::run`], [`Share`] |
//! | know that its kernel is sound | [`Builder::strict`], [`Guest::check_kernel`], [`Guest::findings`] |
//! | talk to its console | [`Guest::wait_for`], [`Guest::type_text`] |
//! | be its peer | [`HostPeer`] |
//! | give it a coprocessor, or speak rpmsg | [`Remoteproc`], [`RpmsgPeer`] |
//! | exchange messages with a program in it | [`queue`] |
//! | link across processes | [`Link::socket`] |
//! | link many guests, or QEMU | [`Ivshmem`], [`Broker`], [`IvshmemPeer`] |
//! | make it quicker | [`Builder::low_latency`], [`Builder::pin`], [`Guest::tuning`] |
//! | run a stranger's guest | [`Builder::sandbox`] |
//! | find a bug | [`Builder::check`], [`Guest::post_mortem`], [`Builder::core`], [`Builder::gdb`] |
//! | run a test many times from one boot | [`System::checkpoint`], [`SystemBuilder::repeat`] |
//! | provoke a race | [`Builder::fault`], [`Builder::chaos`] |
//! | see what happened | [`Outcome`], [`Guest::stats`], [`Guest::mailboxes`], [`Trace`] |
//!
//! Where a wait takes a timeout, `Duration::MAX` is none. The library never exits the process,
//! prints, or touches the terminal.
//!
//! # Features
//!
//! With no feature, the library has guests, pairs, links, peers, queues, traces and the sandbox.
//!
//! | Feature | Adds |
//! |---|---|
//! | `diagnostics` | post-mortems, core files, the checker and faults |
//! | `system` | [`System`], with `diagnostics` |
//! | `boot-cache` | [`SystemBuilder::boot_cache`], with `system` |
//! | `gdb` | [`Builder::gdb`], with `diagnostics` |
//! | `rpmsg` | [`RpmsgPeer`] |
//! | `linux` | [`Linux`] and [`Guest::linux`] |
//! | `cli`, the default | all of these, and the `tandem` command |
//!
//! # Signals
//!
//! Tandem sends `SIGRTMIN + 7` to its own vCPU threads to get them out of the guest. If the
//! program has no handler for that signal, starting a guest installs one that does nothing.
//! A sandbox also takes `SIGSYS`.

// Some helpers and links in the docs serve only a feature. The full build finds those that serve none.
#![cfg_attr(not(feature = "cli"), allow(dead_code, rustdoc::broken_intra_doc_links))]

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod pair;
mod sandbox;

mod vm;

#[cfg(feature = "system")]
mod system;

mod guest;

#[cfg(feature = "rpmsg")]
mod rpmsg;

mod host;
mod ivshmem;
mod peer;

pub mod queue;

mod confinement;
mod event;
mod link;
#[cfg(feature = "linux")]
mod linux;
mod remoteproc;
mod share;
#[cfg(feature = "diagnostics")]
mod spelling;
mod stop;

pub use confinement::Confinement;
pub use event::{CHANNELS, Event};
#[doc(hidden)]
pub use guest::ONLY_GUEST;
pub use guest::{Builder, Console, Guest, State, Trace};
pub use host::{Capability, Host, Setting, Virtualization};
pub use ivshmem::{Broker, BrokerBuilder, Ivshmem, IvshmemActivity, IvshmemPeer};
pub use link::Link;
#[cfg(feature = "linux")]
pub use linux::Linux;
pub use pair::{Pair, PairBuilder};
pub use peer::{Activity, HostPeer};
pub use remoteproc::Remoteproc;
#[cfg(feature = "rpmsg")]
pub use rpmsg::{RpmsgMessage, RpmsgPeer};
pub use sandbox::ProcessSandbox;
pub use share::Share;
pub use stop::StopToken;
#[cfg(feature = "system")]
pub use system::{
    MemberVerdict, OutputStream, Process, System, SystemBuilder, SystemLink, Verdict,
};
#[cfg(feature = "system")]
#[doc(hidden)]
pub use system::{PAIR_LINK, PreparedSystem, Series, remote_names};
pub use tandem_devices::ivshmem::IvshmemStats;
pub use tandem_devices::mailbox::{MailboxRegisters, MailboxState, MailboxStats};
pub use tandem_devices::pci::VectorState;
pub use tandem_machine::{MemoryStats, PageFaults, Stats, Unanswered};
pub use tandem_spec::{
    Error, ErrorKind, Fault, Finding, FindingKind, Mode, OnReset, Outcome, Side, TestResult,
    TestStatus, Tuning,
};
pub use vm::Vm;

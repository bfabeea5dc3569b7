//! The emulated host: upstream KVM inside QEMU's emulation of AMD-V, which sees this machine's files.
//!
//! ```text
//! client ─┐ UNIX sockets           one virtio port           ┌─ command
//! client ─┴────────────── server ══════ QEMU ══════ agent ───┴─ command
//! ```
//!
//! The server is a process of its own, so that the host outlives the client that started it. It
//! passes each connection through a tunnel to the agent. Both are the `tandem` program.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod client;

pub mod agent;
pub mod server;

mod process;

mod machine;
pub mod meeting;
pub mod tunnel;

mod qemu;
mod relay;

pub mod wire;

pub use client::{EmulatedHost, RunningCommand};
pub use relay::{pump, relay};
pub use wire::SUBCOMMAND;

/// A folder in the emulated host's memory. Unlike this machine's folders, it can hold sockets.
pub const MEMORY_FOLDER: &str = "/dev/tandem";
/// This machine's files once more, through a cache. Only so can they be mapped for writing.
pub const CACHED_ROOT: &str = "/dev/cached";

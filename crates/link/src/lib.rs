//! The eventfds and shared memory of a link, and how its two ends come to hold them.
//!
//! This crate knows no guest. It is internal to `tandem-vmm` and has no stable interface.

mod end;
mod error;
mod event;
mod fds;
pub mod ivshmem;
mod local;
mod memory;
mod signal;
mod size;
mod socket;
mod worker;

pub use end::{End, Membership, Peer, Request, Side};
pub use error::{Error, Refusal};
pub use event::{CHANNELS, EVENTS, Event};
pub use local::LocalLink;
pub use memory::{SharedMemory, check_shm_size};
pub use signal::Signal;
pub use size::Size;
pub use socket::{Patience, PrivateListener, connect_private, join};
pub use tandem_sandbox::Role;
pub use worker::Worker;

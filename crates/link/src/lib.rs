//! The eventfds and shared memory of a link, and how its two ends come to hold them.
//!
//! This crate knows nothing of guests. It is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
pub mod ivshmem;

mod local;
mod socket;

mod end;

mod deadline;
mod fds;
mod memory;

mod error;

mod event;
mod limits;

pub use deadline::JoinDeadline;
pub use end::{End, EndSnapshot, LinkChange, Membership, Peer, Request};
pub use error::{Error, Refusal};
pub use event::{CHANNELS, EVENTS, Event};
pub use local::LocalLink;
pub use memory::{SharedMemory, check_shm_size, open_memory};
pub use socket::{PrivateListener, connect_private, join, rejoin};
pub use tandem_spec::Side;

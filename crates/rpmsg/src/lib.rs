//! rpmsg, as Linux and OpenAMP speak it: messages on two virtio rings in shared memory.
//!
//! The *host* owns the rings and the buffers, and the *remote* only borrows them. A [`Bus`] is
//! either end. It never waits and rings no doorbell, so firmware and programs can both use it. It
//! does not trust the other end.

#![no_std]

// A module imports only from those that are listed after it.
mod bus;

pub mod table;
mod vring;

mod message;
mod ring_layout;

mod memory;

mod error;

mod protocol;

pub use bus::{Bus, Layout, Role};
pub use error::Error;
pub use memory::{Memory, ReadMemory};
pub use message::{Announcement, Message, NAME_SERVICE, read_message};
pub use protocol::{BUFFER_SIZE, CHANNEL, LARGEST_MESSAGE};
pub use ring_layout::{Place, RingLayout};
pub use table::RESOURCE_TABLE;

//! Messages between two processors that share memory and can interrupt each other.
//!
//! A [`Queue`] is one end of a channel: a ring to send on and a ring to receive on. While messages
//! keep coming it polls, and no doorbell is rung; when they stop, it sleeps. The other end may use
//! this crate or the C header `tandem_queue.h`. It is not trusted, and it may die and come back.
//!
//! The crate needs no allocator, and no atomics beyond 32-bit loads and stores. To use it on a new
//! system, implement [`Platform`].

#![cfg_attr(not(test), no_std)]

mod end;
mod error;
mod layout;
#[cfg(test)]
mod loom_tests;
mod memory;
mod pace;
mod platform;
mod presence;
mod queue;
mod ring;
mod wait;

pub use end::Want;
pub use error::Error;
pub use layout::{Side, VERSION};
pub use memory::Region;
pub use pace::{Pace, Policy};
pub use platform::{LinkNews, Platform};
pub use queue::{Message, Poller, Queue, Slot};

//! Messages between two processors that share memory and can interrupt each other.
//!
//! A [`Queue`] is one end of a channel: a ring to send on and a ring to receive on. While messages
//! keep coming it polls, and no doorbell is rung; when they stop, it sleeps. The other end may use
//! this crate or the C header `tandem_queue.h`. It is not trusted, and it may die and come back.
//!
//! The crate needs no allocator, and no atomics beyond 32-bit loads and stores. To use it on a new
//! system, implement [`Platform`].

#![cfg_attr(not(test), no_std)]

// A module imports only from those that are listed after it.
mod queue;

#[cfg(test)]
mod loom_tests;
mod wait;

mod end;

mod region;
mod ring;

mod layout;

mod error;
mod presence;

mod format;
mod memory;
mod pace;
mod platform;

pub use end::Want;
pub use error::Error;
pub use format::VERSION;
pub use layout::Side;
pub use pace::{Pace, Policy};
pub use platform::{LinkNews, Platform};
pub use queue::{Message, Poller, Queue, Slot};
pub use region::Region;

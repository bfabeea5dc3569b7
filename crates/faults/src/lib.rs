//! Chooses the faults that strike at each event, and finds the few that a failure needs.
//!
//! Nothing here knows of devices or clocks, so a seed gives the same faults at the same events.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it.
mod injector;

mod chaos;
mod shrink;

mod split_mix;

pub use chaos::at_its_longest;
pub use injector::{EventKey, Injector, Target};
pub use shrink::shrink;

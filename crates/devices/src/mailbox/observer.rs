//! What a mailbox tells those who watch its events, such as a trace.

use std::sync::Arc;

use tandem_link::Event;

/// A step in an event's life at one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The guest signalled the peer.
    Signal(Event),
    /// The peer's signal came while the event was not live.
    Hold(Event),
    /// The guest is interrupted for it.
    Deliver(Event),
    /// The guest took a held event from a register, with no interrupt.
    Poll(Event),
    /// A peer attached, or left.
    Peer(bool),
}

/// Is told of each step before it takes effect. It runs under the device's lock, so it must not wait.
pub type Observer = Arc<dyn Fn(Step) + Send + Sync>;

/// The chain of observers that each event passes, in order. If there is one, all events take the
/// path through the VMM, because the kernel's path tells nobody.
#[derive(Clone, Default)]
pub struct Observers(pub Vec<Observer>);

impl Observers {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn tell(&self, step: Step) {
        self.0.iter().for_each(|observer| observer(step));
    }
}

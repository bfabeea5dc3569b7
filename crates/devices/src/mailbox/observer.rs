//! Hooks for watching a mailbox's events, as a trace does.

use std::sync::Arc;

use tandem_link::Event;

/// A step in an event's life at one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The guest signalled the peer.
    Signal(Event),
    /// The peer's signal arrived while its interrupt was disabled or masked, so it is held.
    Hold(Event),
    /// The guest is interrupted for the event.
    Deliver(Event),
    /// The guest took a held event from a register, with no interrupt.
    Poll(Event),
    /// A peer attached (`true`) or left (`false`).
    Peer(bool),
}

/// Called with each step before it takes effect. It runs under the device's lock, so it must not
/// block.
pub type Observer = Arc<dyn Fn(Step) + Send + Sync>;

/// A mailbox's observers, called in order. If there are any, all events go through the VMM, because
/// ioeventfds and irqfds would bypass them.
#[derive(Clone, Default)]
pub struct Observers(pub Vec<Observer>);

impl Observers {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn notify(&self, step: Step) {
        for observer in &self.0 {
            observer(step);
        }
    }
}

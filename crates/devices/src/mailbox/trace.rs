//! What a traced mailbox reports.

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

/// Is told of each step before it takes effect, under the device's lock: it must not wait.
pub type Tracer = std::sync::Arc<dyn Fn(Step) + Send + Sync>;

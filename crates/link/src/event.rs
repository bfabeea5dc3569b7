//! The channels of a mailbox link, and the events on them.

/// The number of channels on a link.
pub const CHANNELS: usize = 8;
/// The number of events in each direction: DATA and TX_DONE on every channel.
pub const EVENTS: usize = 2 * CHANNELS;

/// What one end can signal to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// "A message for you", on this channel.
    Data(usize),
    /// "I took your message", on this channel.
    TxDone(usize),
}

impl Event {
    /// The event's place among [`EVENTS`], which is also its MSI-X vector and its doorbell.
    pub const fn index(self) -> usize {
        match self {
            Self::Data(channel) => 2 * channel,
            Self::TxDone(channel) => 2 * channel + 1,
        }
    }

    /// The event at `index`, if there is one.
    pub const fn from_index(index: usize) -> Option<Self> {
        match index {
            EVENTS.. => None,
            _ if index.is_multiple_of(2) => Some(Self::Data(index / 2)),
            _ => Some(Self::TxDone(index / 2)),
        }
    }

    /// Every event, in the order of their indices.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..EVENTS).filter_map(Self::from_index)
    }
}

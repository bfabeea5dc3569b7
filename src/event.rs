//! The events of a mailbox link.

use tandem_spec::{Error, ErrorKind};

/// The number of channels on a link.
pub const CHANNELS: usize = tandem_link::CHANNELS;

/// What one end of a link signals to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// "A message for you", on this channel.
    Data(usize),
    /// "I took your message", on this channel.
    TxDone(usize),
}

impl Event {
    /// Fails for a channel that does not exist.
    pub(crate) fn checked(self) -> Result<tandem_link::Event, Error> {
        match self {
            Self::Data(channel @ ..CHANNELS) => Ok(tandem_link::Event::Data(channel)),
            Self::TxDone(channel @ ..CHANNELS) => Ok(tandem_link::Event::TxDone(channel)),
            Self::Data(channel) | Self::TxDone(channel) => Err(Error::new(
                ErrorKind::Config,
                format!("a link has channels 0 to {}, not {channel}", CHANNELS - 1),
            )),
        }
    }

    pub(crate) fn from_link(event: tandem_link::Event) -> Self {
        match event {
            tandem_link::Event::Data(channel) => Self::Data(channel),
            tandem_link::Event::TxDone(channel) => Self::TxDone(channel),
        }
    }
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Data(channel) => write!(f, "DATA on channel {channel}"),
            Self::TxDone(channel) => write!(f, "TX_DONE on channel {channel}"),
        }
    }
}

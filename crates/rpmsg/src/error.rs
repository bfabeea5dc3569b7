//! What can go wrong.

use core::fmt;

use crate::protocol::LARGEST_MESSAGE;

/// Why a call has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A message has more than [`LARGEST_MESSAGE`] bytes.
    TooLong,
    /// The name service cannot carry this name.
    BadName,
    /// The memory cannot hold this layout.
    TooSmall,
    /// The other end has broken the protocol. The bus is down until that end starts anew.
    Corrupt(&'static str),
}

// Written out, so that the copy in a firmware project builds without any other crate.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLong => {
                write!(f, "an rpmsg message has at most {LARGEST_MESSAGE} bytes")
            }
            Self::BadName => f.write_str("a service's name has 1 to 31 bytes, and no NUL"),
            Self::TooSmall => {
                f.write_str("the shared memory is too small for the rings and their buffers")
            }
            Self::Corrupt(why) => write!(f, "the other end has corrupted rpmsg's memory: {why}"),
        }
    }
}

impl core::error::Error for Error {}

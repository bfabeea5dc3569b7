//! The errors of a queue.

use core::fmt;

use crate::format::{MIN_REGION_SIZE, VERSION};

/// Why a call on a queue failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The timeout passed before there was a message, or room for one.
    TimedOut,
    /// The other end closed or died, and the call would have waited for it. The queue stays
    /// usable: the next call waits for a successor.
    PeerGone,
    /// The shared memory breaks the layout's rules.
    Corrupt(&'static str),
    /// The memory was set up under another version of the layout.
    Version(u32),
    /// The memory was set up for another size.
    SizeDiffers {
        /// The ring size that this end would use, in bytes.
        ours: u32,
        /// The ring size that is recorded in the memory, in bytes.
        theirs: u32,
    },
    /// The memory cannot hold a queue.
    BadRegion,
    /// A message does not fit in the ring, in its slot or in the caller's buffer.
    TooLarge {
        /// The bytes that were needed.
        length: usize,
        /// The bytes that were available.
        room: usize,
    },
}

// Written out, so that the copy in a firmware project builds without any other crate.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("the queue's timeout passed"),
            Self::PeerGone => f.write_str("the queue's other end has gone"),
            Self::Corrupt(why) => write!(f, "the queue is corrupt: {why}"),
            Self::Version(theirs) => write!(
                f,
                "the queue has layout version {theirs}, and this end knows version {VERSION}"
            ),
            Self::SizeDiffers { ours, theirs } => write!(
                f,
                "the queue was set up with rings of {theirs} bytes, and this end's would have {ours}"
            ),
            Self::BadRegion => {
                write!(f, "a queue needs {MIN_REGION_SIZE} bytes or more, aligned to 8")
            }
            Self::TooLarge { length, room } => {
                write!(f, "a message of {length} bytes does not fit in {room}")
            }
        }
    }
}

impl core::error::Error for Error {}

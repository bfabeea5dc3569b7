//! The errors of a queue.

/// Why a call on a queue failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The timeout passed before there was a message, or room for one.
    #[error("the queue's timeout passed")]
    TimedOut,
    /// The other end closed or died, and the call would have waited for it. The queue stays
    /// usable: the next call waits for a successor.
    #[error("the queue's other end has gone")]
    PeerGone,
    /// The shared memory breaks the layout's rules.
    #[error("the queue is corrupt: {0}")]
    Corrupt(&'static str),
    /// The memory was set up under another version of the layout.
    #[error("the queue has layout version {0}, and this end knows version {v}", v = crate::VERSION)]
    Version(u32),
    /// The memory was set up for another size.
    #[error("the queue was set up with rings of {theirs} bytes, and this end's would have {ours}")]
    SizeDiffers {
        /// The ring size that this end would use, in bytes.
        ours: u32,
        /// The ring size that is recorded in the memory, in bytes.
        theirs: u32,
    },
    /// The memory cannot hold a queue.
    #[error(
        "a queue needs {least} bytes or more, aligned to 8",
        least = crate::layout::MIN_REGION_SIZE
    )]
    BadRegion,
    /// A message does not fit in the ring, in its slot or in the caller's buffer.
    #[error("a message of {length} bytes does not fit in {room}")]
    TooLarge {
        /// The bytes that were needed.
        length: usize,
        /// The bytes that were available.
        room: usize,
    },
}

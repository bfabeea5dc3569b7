//! Where things are in a queue's memory. docs/queue.md is the contract.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Error;
use crate::format::{CACHE_LINE, CONTROL, LARGEST_RING, MIN_REGION_SIZE, VERSION};
use crate::memory::Memory;

const MAGIC: u32 = u32::from_le_bytes(*b"TDMQ");

/// Offsets in a side's control block.
const MAGIC_AT: u32 = 0;
const VERSION_AT: u32 = 4;
const RING_SIZE_AT: u32 = 8;
pub(crate) const LIFE_AT: u32 = 12;
pub(crate) const MESSAGE_WISH_AT: u32 = 16;
pub(crate) const ROOM_WISH_AT: u32 = 20;
/// The tail has its own cache line, away from the words above, which the peer reads at each
/// message.
pub(crate) const TAIL_AT: u32 = 128;

/// One of the two ends of a link or of a channel. A guest reads its side from the CFG register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Side 0 of a mailbox, which its first end takes unless it names the other; or the lower of two ivshmem IDs.
    Zero,
    /// Side 1 of a mailbox, or the higher of two ivshmem IDs.
    One,
}

impl Side {
    /// 0 or 1.
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The side numbered `index`, if there is one.
    pub const fn from_index(index: u32) -> Option<Self> {
        match index {
            0 => Some(Self::Zero),
            1 => Some(Self::One),
            _ => None,
        }
    }

    /// The peer's side.
    pub const fn other(self) -> Self {
        match self {
            Self::Zero => Self::One,
            Self::One => Self::Zero,
        }
    }
}

/// The offsets of the control block and the ring that one side writes.
#[derive(Clone, Copy)]
pub(crate) struct Half {
    pub(crate) control: u32,
    pub(crate) ring: u32,
    pub(crate) ring_size: u32,
}

impl Half {
    /// Returns the half that `side` writes, and then its peer's.
    pub(crate) fn both(size: usize, side: Side) -> Result<[Self; 2], Error> {
        let size = u32::try_from(size).unwrap_or(u32::MAX);
        if size < MIN_REGION_SIZE {
            return Err(Error::BadRegion);
        }
        let ring_size = ((size / 2 - CONTROL) / CACHE_LINE * CACHE_LINE).min(LARGEST_RING);
        let half = |index: u32| Self {
            control: index * CONTROL,
            ring: 2 * CONTROL + index * ring_size,
            ring_size,
        };
        Ok([half(side as u32), half(1 - side as u32)])
    }

    /// Succeeds if this half's side has never opened the queue, or opened it with our layout.
    pub(crate) fn check(&self, memory: &impl Memory) -> Result<(), Error> {
        let field = |at| memory.load(self.control + at, Acquire);
        match (field(MAGIC_AT), field(VERSION_AT), field(RING_SIZE_AT)) {
            (0, ..) => Ok(()),
            (MAGIC, VERSION, size) if size == self.ring_size => Ok(()),
            (MAGIC, VERSION, theirs) => Err(Error::SizeDiffers { ours: self.ring_size, theirs }),
            (MAGIC, version, _) => Err(Error::Version(version)),
            _ => Err(Error::Corrupt("its memory holds something else")),
        }
    }

    pub(crate) fn write_header(&self, memory: &impl Memory) {
        memory.store(self.control + VERSION_AT, VERSION, Relaxed);
        memory.store(self.control + RING_SIZE_AT, self.ring_size, Relaxed);
        memory.store(self.control + MAGIC_AT, MAGIC, Release);
    }

    /// Zeroes the control block and the ring's first tag. Nothing else is read before it is
    /// written.
    pub(crate) fn wipe(&self, memory: &impl Memory) {
        let control = (self.control..self.control + CONTROL).step_by(4);
        for at in control.chain([self.ring]) {
            memory.store(at, 0, Release);
        }
    }
}

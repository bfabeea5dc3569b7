//! The producer and the consumer of one ring. Neither waits, nor rings a doorbell.
//!
//! A ring holds *records*. Each starts with a 32-bit *tag*, which says that nothing is there yet,
//! that the ring wraps, or that a message of some length follows. The consumer polls the next tag,
//! not an index, so a short message and its tag travel in one cache line. Each end keeps its own
//! offset, and checks what it reads from the other.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Error;
use crate::layout::{Half, TAIL_AT};
use crate::memory::Memory;

/// The size of a record's header, a tag and four unused bytes. Records are aligned to it too.
const HEADER: u32 = 8;

/// How many bytes ahead the producer prefetches: far enough to hide a cache miss.
const PREFETCH_DISTANCE: u32 = 256;

const NOTHING: u32 = 0;
const WRAP: u32 = 1;
/// The tag bit that marks a message. The lower bits hold its length.
const MESSAGE: u32 = 1 << 31;

/// A special length that fits only when the ring is empty.
pub(crate) const ALL: u32 = u32::MAX;

enum Record {
    Nothing,
    Wrap,
    Message(u32),
}

#[inline]
fn record_size(length: u32) -> u32 {
    HEADER + length.next_multiple_of(HEADER)
}

#[inline]
fn read_record(memory: &impl Memory, half: &Half, offset: u32) -> Result<Record, Error> {
    match memory.load(half.ring + offset, Acquire) {
        NOTHING => Ok(Record::Nothing),
        WRAP if offset != 0 => Ok(Record::Wrap),
        tag if tag < MESSAGE => Err(Error::Corrupt("a record has no valid tag")),
        tag if offset + record_size(tag - MESSAGE) < half.ring_size => {
            Ok(Record::Message(tag - MESSAGE))
        }
        _ => Err(Error::Corrupt("a message reaches past the end of the ring")),
    }
}

fn read_tail(memory: &impl Memory, consumer: &Half) -> Result<u32, Error> {
    let tail = memory.load(consumer.control + TAIL_AT, Acquire);
    let is_valid = tail < consumer.ring_size && tail.is_multiple_of(HEADER);
    if is_valid { Ok(tail) } else { Err(Error::Corrupt("a tail is no offset of a record")) }
}

pub(crate) struct Producer {
    own: Half,
    peer: Half,
    /// Where the next record goes. The tag there is always `NOTHING`.
    head: u32,
    /// The consumer's tail, as we read it when we last ran out of room.
    tail: u32,
    /// The offset and tag of the first unpublished record. Until that tag is stored, the consumer
    /// sees none of the later records either.
    unpublished: Option<(u32, u32)>,
}

impl Producer {
    /// Finds the head by walking the records that an earlier producer left.
    pub(crate) fn resume(memory: &impl Memory, own: Half, peer: Half) -> Result<Self, Error> {
        let tail = read_tail(memory, &peer)?;
        let (mut head, mut has_wrapped) = (tail, false);
        while !has_wrapped || head < tail {
            match read_record(memory, &own, head)? {
                Record::Nothing => return Ok(Self { own, peer, head, tail, unpublished: None }),
                Record::Message(length) => head += record_size(length),
                Record::Wrap if has_wrapped => break,
                Record::Wrap => (head, has_wrapped) = (0, true),
            }
        }
        Err(Error::Corrupt("the records have no end"))
    }

    pub(crate) fn largest_message(&self) -> u32 {
        self.own.ring_size - 2 * HEADER
    }

    /// Where the next message's bytes go.
    #[inline]
    pub(crate) fn payload(&self) -> u32 {
        self.own.ring + self.head + HEADER
    }

    /// Whether a message of `length` bytes fits. This may append a wrap, which the caller must
    /// publish.
    #[inline]
    pub(crate) fn make_room(&mut self, memory: &impl Memory, length: u32) -> Result<bool, Error> {
        if self.fits(memory, length) {
            return Ok(true);
        }
        let tail = read_tail(memory, &self.peer)?;
        let (is_past_old, is_before_head) = (self.tail <= tail, tail <= self.head);
        let is_between = match self.tail <= self.head {
            true => is_past_old && is_before_head,
            false => is_past_old || is_before_head,
        };
        if !is_between {
            return Err(Error::Corrupt("the tail went back, or past the last message"));
        }
        self.tail = tail;
        Ok(self.fits(memory, length))
    }

    #[inline]
    fn fits(&mut self, memory: &impl Memory, length: u32) -> bool {
        if length == ALL {
            return self.tail == self.head;
        }
        if self.tail <= self.head {
            if self.head + record_size(length) < self.own.ring_size {
                return true;
            }
            if self.tail == 0 {
                return false;
            }
            self.append(memory, WRAP, 0);
        }
        self.head + record_size(length) < self.tail
    }

    /// Appends a message. `make_room` must have succeeded for at least `length`.
    #[inline]
    pub(crate) fn commit(&mut self, memory: &impl Memory, length: u32) {
        self.append(memory, MESSAGE | length, self.head + record_size(length));
    }

    #[inline]
    fn append(&mut self, memory: &impl Memory, tag: u32, next: u32) {
        // Clear the next tag, or stale bytes from the previous lap would be read as one.
        memory.store(self.own.ring + next, NOTHING, Relaxed);
        match self.unpublished {
            Some(_) => memory.store(self.own.ring + self.head, tag, Relaxed),
            None => self.unpublished = Some((self.head, tag)),
        }
        self.head = next;
        // Prefetch, or the barrier after each message would wait for the line to leave the peer's
        // cache.
        if self.tail.wrapping_sub(next) > 2 * PREFETCH_DISTANCE {
            memory.prepare_to_write(self.own.ring + next + PREFETCH_DISTANCE);
        }
    }

    /// Makes the appended records visible to the consumer. Returns whether there were any.
    #[inline]
    pub(crate) fn publish(&mut self, memory: &impl Memory) -> bool {
        let Some((offset, tag)) = self.unpublished.take() else { return false };
        memory.store(self.own.ring + offset, tag, Release);
        true
    }
}

pub(crate) struct Consumer {
    own: Half,
    peer: Half,
    /// The first record that is not released.
    tail: u32,
    has_moved: bool,
}

impl Consumer {
    /// Goes on with the first message that an earlier consumer did not release.
    pub(crate) fn resume(memory: &impl Memory, own: Half, peer: Half) -> Result<Self, Error> {
        Ok(Self { own, peer, tail: read_tail(memory, &own)?, has_moved: false })
    }

    /// The next message's length. This may skip a wrap, which frees room that the caller must
    /// publish.
    #[inline]
    pub(crate) fn peek(&mut self, memory: &impl Memory) -> Result<Option<u32>, Error> {
        loop {
            match read_record(memory, &self.peer, self.tail)? {
                Record::Nothing => return Ok(None),
                Record::Message(length) => return Ok(Some(length)),
                Record::Wrap => (self.tail, self.has_moved) = (0, true),
            }
        }
    }

    /// The offset of the next message's bytes.
    #[inline]
    pub(crate) fn payload(&self) -> u32 {
        self.peer.ring + self.tail + HEADER
    }

    /// Moves past the next message. `length` comes from `peek`, because the peer may have changed
    /// the tag since.
    #[inline]
    pub(crate) fn release(&mut self, length: u32) {
        (self.tail, self.has_moved) = (self.tail + record_size(length), true);
    }

    /// Stores the tail, so that the producer sees the freed room. Returns whether it had moved.
    #[inline]
    pub(crate) fn publish(&mut self, memory: &impl Memory) -> bool {
        if self.has_moved {
            memory.store(self.own.control + TAIL_AT, self.tail, Release);
        }
        core::mem::take(&mut self.has_moved)
    }
}

//! One end of a split virtqueue whose buffers each take one descriptor.
//!
//! The host gives buffers on the available ring and takes them back from the used ring. The remote
//! does the reverse.

use core::sync::atomic::{Ordering, fence};

use crate::error::Error;
use crate::memory::{Memory, ReadMemory};
use crate::protocol::BUFFER_SIZE;
use crate::ring_layout::{Place, RingLayout};

const REMOTE_WRITES: u16 = 2;
/// In either ring's flags: its writer wants no doorbell for this vring.
const IS_QUIET: u16 = 1;
/// Linux uses no more, however large the ring.
const MOST_BUFFERS: u16 = 256;

/// How this end finds a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Buffers {
    /// The host has one for each descriptor from `start` on, and never reads an address back.
    Own { start: usize, base: u64, remote_writes: bool },
    /// The remote follows the descriptor.
    Borrowed { base: u64 },
}

pub(crate) struct Buffer {
    id: u16,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

pub(crate) struct Vring {
    layout: RingLayout,
    buffers: Buffers,
    /// How many of the host's buffers have been in use.
    issued: u16,
    taken: u16,
    given: u16,
}

/// The memory that the host needs for the buffers of the ring at `place`.
pub(crate) fn buffer_bytes(place: Place) -> usize {
    place.size.min(MOST_BUFFERS.into()) * BUFFER_SIZE
}

impl Vring {
    /// For the host, this also empties the ring.
    pub(crate) fn open(memory: &Memory, place: Place, buffers: Buffers) -> Result<Self, Error> {
        let layout = RingLayout::new(place)?;
        let length = layout.end() - place.start;
        memory.range(place.start, length)?;
        if let Buffers::Own { .. } = buffers {
            memory.clear(place.start, length)?;
        }
        Ok(Self { layout, buffers, issued: 0, taken: 0, given: 0 })
    }

    /// Whether the ring is as this end left it. A host that starts anew empties it.
    pub(crate) fn is_intact(&self, memory: &Memory) -> bool {
        memory.load16(self.rings().0 + RingLayout::INDEX) == Ok(self.given)
    }

    /// Asks the other end to ring no doorbell when it gives a buffer, or to ring again.
    pub(crate) fn set_quiet(&self, memory: &Memory, is_quiet: bool) -> Result<(), Error> {
        memory.store16(self.rings().0, if is_quiet { IS_QUIET } else { 0 })
    }

    /// One of the host's buffers that has never been given.
    pub(crate) fn take_new(&mut self) -> Option<Buffer> {
        let Buffers::Own { start, .. } = self.buffers else { return None };
        let id = Some(self.issued).filter(|&id| id < self.layout.size.min(MOST_BUFFERS))?;
        self.issued += 1;
        Some(Buffer { id, offset: start + usize::from(id) * BUFFER_SIZE, size: BUFFER_SIZE })
    }

    /// The next buffer that the other end has given.
    pub(crate) fn take(&mut self, memory: &Memory) -> Result<Option<Buffer>, Error> {
        match memory.load16(self.rings().1 + RingLayout::INDEX)?.wrapping_sub(self.taken) {
            0 => return Ok(None),
            ahead if ahead > self.layout.size => {
                return Err(Error::Corrupt("a ring's index has jumped"));
            }
            _ => {}
        }
        let index = self.taken;
        self.taken = self.taken.wrapping_add(1);
        let no_buffer = Error::Corrupt("a ring names a buffer that does not exist");
        Ok(Some(match self.buffers {
            Buffers::Own { start, remote_writes, .. } => {
                let entry = self.layout.used_entry(index);
                let id = memory.load32(entry)?.try_into().ok().filter(|&id| id < self.issued);
                let id: u16 = id.ok_or(no_buffer)?;
                let size = if remote_writes { memory.load_size(entry + 4)? } else { BUFFER_SIZE };
                Buffer { id, offset: start + usize::from(id) * BUFFER_SIZE, size }
            }
            Buffers::Borrowed { base } => {
                let id = memory.load16(self.layout.available_entry(index))?;
                if id >= self.layout.size {
                    return Err(no_buffer);
                }
                // A BAR is aligned to its size, so the low bits of any address in it are the offset.
                let address = self.address_of(memory, id)?.wrapping_sub(base);
                let offset = usize::try_from(address % memory.size() as u64).unwrap_or(0);
                Buffer {
                    id,
                    offset,
                    size: memory.load_size(self.layout.descriptor(id) + RingLayout::LENGTH)?,
                }
            }
        }))
    }

    /// Hands `buffer` over, with `length` as its length. Returns whether the other end wants a doorbell.
    pub(crate) fn give(
        &mut self,
        memory: &Memory,
        buffer: &Buffer,
        length: usize,
    ) -> Result<bool, Error> {
        let length = length.try_into().unwrap_or(0);
        if let Buffers::Own { base, remote_writes, .. } = self.buffers {
            let descriptor = self.layout.descriptor(buffer.id);
            memory.write(descriptor, &base.wrapping_add(buffer.offset as u64).to_le_bytes())?;
            memory.store32(descriptor + RingLayout::LENGTH, length)?;
            memory.store16(descriptor + 12, if remote_writes { REMOTE_WRITES } else { 0 })?;
            memory.store16(self.layout.available_entry(self.given), buffer.id)?;
        } else {
            memory.store32(self.layout.used_entry(self.given), buffer.id.into())?;
            memory.store32(self.layout.used_entry(self.given) + 4, length)?;
        }
        self.given = self.given.wrapping_add(1);
        let (own, other) = self.rings();
        memory.store16(own + RingLayout::INDEX, self.given)?;
        // The other end clears its flag and then reads the index, so one of us sees the other's write.
        fence(Ordering::SeqCst);
        Ok(memory.load16(other)? & IS_QUIET == 0)
    }

    fn address_of(&self, memory: &Memory, id: u16) -> Result<u64, Error> {
        let mut address = [0; 8];
        memory.read(self.layout.descriptor(id), &mut address).map(|()| u64::from_le_bytes(address))
    }

    /// The ring that this end writes, and the one that it reads. Each starts with its flags and index.
    fn rings(&self) -> (usize, usize) {
        match self.buffers {
            Buffers::Own { .. } => (self.layout.available, self.layout.used),
            Buffers::Borrowed { .. } => (self.layout.used, self.layout.available),
        }
    }
}

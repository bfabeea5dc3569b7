//! Where the parts of a split virtqueue lie in the shared memory.

use crate::error::Error;

/// Where a vring is, as the resource table says.
#[derive(Clone, Copy)]
pub struct Place {
    pub(crate) start: usize,
    pub(crate) alignment: usize,
    pub(crate) size: usize,
}

/// The offsets of a vring's parts. The two rings each have 16 bits of flags, an index, and entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RingLayout {
    descriptors: usize,
    /// The ring that the host writes.
    pub available: usize,
    /// The ring that the remote writes.
    pub used: usize,
    /// The number of descriptors, and of entries in each ring.
    pub size: u16,
}

impl RingLayout {
    /// The offset of the index within either ring.
    pub const INDEX: usize = 2;
    /// The offset of the length within a descriptor, after its 64-bit address.
    pub const LENGTH: usize = 8;

    /// Fails if no vring can be at `place`. It may still lie outside the memory.
    pub fn new(place: Place) -> Result<Self, Error> {
        let Place { start, alignment, size } = place;
        let is_sound = |value: usize| value.is_power_of_two() && value <= 1 << 15;
        // The limit on `start` keeps the sums from overflowing in 32-bit firmware.
        if !is_sound(size) || !is_sound(alignment) || start > usize::MAX / 2 {
            return Err(Error::Corrupt("a ring has a bad address, size or alignment"));
        }
        let available = start + 16 * size;
        let used = (available + 6 + 2 * size).next_multiple_of(alignment);
        Ok(Self { descriptors: start, available, used, size: size.try_into().unwrap_or(1) })
    }

    /// The offset of descriptor `id`.
    pub fn descriptor(&self, id: u16) -> usize {
        self.descriptors + 16 * usize::from(id)
    }

    /// The offset of the available ring's entry for the running `index`: a 16-bit ID.
    pub fn available_entry(&self, index: u16) -> usize {
        self.available + 4 + 2 * usize::from(index % self.size)
    }

    /// The offset of the used ring's entry for the running `index`: an ID and a length, of 32 bits each.
    pub fn used_entry(&self, index: u16) -> usize {
        self.used + 4 + 8 * usize::from(index % self.size)
    }

    pub(crate) fn end(&self) -> usize {
        self.used + 6 + 8 * usize::from(self.size)
    }
}

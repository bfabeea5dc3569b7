//! The port I/O and MMIO bus: dispatches each guest access to the device at its address.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::host::Result;

/// The guest's two address spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// I/O ports.
    Ports,
    /// Physical memory.
    Memory,
}

/// A range of registers. An access may have any width and may run past the range's end.
pub trait Device: Send + Sync {
    /// `data` arrives filled with 0xff, which is what an unimplemented register reads as.
    fn read(&self, offset: u64, data: &mut [u8]) -> Result;
    /// A write that means nothing to the device is ignored, and is not an error.
    fn write(&self, offset: u64, data: &[u8]) -> Result;
}

struct Mapping {
    size: u64,
    device: Arc<dyn Device>,
}

/// The devices of both address spaces, by start address.
#[derive(Default)]
pub struct Bus(RwLock<BTreeMap<(Space, u64), Mapping>>);

impl Bus {
    /// Puts `device` at a range that the caller knows to be free.
    pub fn insert(&self, space: Space, start: u64, size: u64, device: Arc<dyn Device>) {
        self.0.write().insert((space, start), Mapping { size, device });
    }

    /// Frees the range at `start`.
    pub fn remove(&self, space: Space, start: u64) {
        self.0.write().remove(&(space, start));
    }

    /// Reads all ones where no device answers.
    pub fn read(&self, space: Space, address: u64, data: &mut [u8]) -> Result {
        data.fill(0xff);
        self.find(space, address).map_or(Ok(()), |(device, offset)| device.read(offset, data))
    }

    /// Does nothing where no device answers.
    pub fn write(&self, space: Space, address: u64, data: &[u8]) -> Result {
        self.find(space, address).map_or(Ok(()), |(device, offset)| device.write(offset, data))
    }

    /// Returns the device at `address` and the offset into it. The lock is released before the
    /// device is called, because a device may block or move a BAR.
    fn find(&self, space: Space, address: u64) -> Option<(Arc<dyn Device>, u64)> {
        let mappings = self.0.read();
        let (&(_, start), mapping) = mappings.range((space, 0)..=(space, address)).next_back()?;
        let offset = address - start;
        (offset < mapping.size).then(|| (mapping.device.clone(), offset))
    }
}

/// The value of an aligned 4-byte access, the only kind that most registers take.
pub(crate) fn aligned_word(offset: u64, data: &[u8]) -> Option<u32> {
    data.try_into().ok().filter(|_| offset.is_multiple_of(4)).map(u32::from_le_bytes)
}

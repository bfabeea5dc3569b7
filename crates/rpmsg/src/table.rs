//! The resource table, in which a remote asks its host for the rings.

use crate::error::Error;
use crate::memory::{Memory, ReadMemory};
use crate::ring_layout::Place;

const VERSION: u32 = 1;
const VIRTIO_DEVICE: u32 = 3;
const RPMSG: u32 = 7;
const HAS_NAME_SERVICE: u32 = 1;
const ANY_ADDRESS: u32 = u32::MAX;
const MOST_ENTRIES: usize = 255;

/// In the virtio status byte: the host has set the rings up.
pub const DRIVER_OK: u8 = 4;

/// A resource table that asks for one rpmsg device, with 32 buffers each way.
#[rustfmt::skip]
pub const RESOURCE_TABLE: [u32; 22] = [
    // The header, and the offset of the only entry.
    VERSION, 1, 0, 0, 20,
    // Its last word holds the status byte and the number of rings.
    VIRTIO_DEVICE, RPMSG, 0, HAS_NAME_SERVICE, 0, 0, 2 << 8,
    // Each ring's address, alignment, size and notification ID.
    ANY_ADDRESS, 64, 32, 0, 0,
    ANY_ADDRESS, 64, 32, 1, 0,
];

/// A remote that was not loaded by its host publishes its table at offset 0, and then clears this
/// word. The host sets it when it takes that table.
pub(crate) const TAKEN: usize = 1020;

pub(crate) fn publish(memory: &Memory) -> Result<(), Error> {
    memory.store32(0, 0)?;
    // The version comes last, so that no host reads half a table.
    for (index, word) in RESOURCE_TABLE.into_iter().enumerate().rev() {
        memory.store32(4 * index, word)?;
    }
    memory.store32(TAKEN, 0)
}

/// Whether a table of the version that we know starts at `offset`.
pub fn is_at(memory: &dyn ReadMemory, offset: usize) -> bool {
    memory.load32(offset) == Ok(VERSION)
}

/// Whether the host has taken the table that was published last.
pub fn is_taken(memory: &dyn ReadMemory) -> bool {
    memory.load32(TAKEN).is_ok_and(|word| word != 0)
}

/// The offset of a table's entry for rpmsg.
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    /// The entries for rpmsg in the table at `table`, with an error for each entry that cannot be read.
    pub fn all(
        memory: &dyn ReadMemory,
        table: usize,
    ) -> Result<impl Iterator<Item = Result<Self, Error>>, Error> {
        let count = memory.load_size(table + 4)?.min(MOST_ENTRIES);
        let device = move |index: usize| {
            let entry = table.saturating_add(memory.load_size(table + 16 + 4 * index)?);
            let is_rpmsg =
                memory.load32(entry)? == VIRTIO_DEVICE && memory.load32(entry + 4)? == RPMSG;
            Ok(is_rpmsg.then_some(Self(entry)))
        };
        Ok((0..count).map(device).filter_map(Result::transpose))
    }

    pub(crate) fn find(memory: &Memory, table: usize) -> Result<Self, Error> {
        memory.range(table, 16)?;
        let missing = Error::Corrupt("the resource table has no rpmsg device");
        Self::all(memory, table)?.next().unwrap_or(Err(missing))
    }

    /// The offset of the virtio status byte.
    pub fn status(self) -> usize {
        self.0 + 24
    }

    pub(crate) fn accept_features(self, memory: &Memory) -> Result<(), Error> {
        memory.store32(self.0 + 16, memory.load32(self.0 + 12)? & HAS_NAME_SERVICE)
    }

    /// Ring 0 carries messages to the host, and ring 1 to the remote.
    pub fn ring(self, memory: &dyn ReadMemory, index: usize) -> Result<Place, Error> {
        let field = |number: usize| memory.load_size(self.ring_entry(index) + 4 * number);
        Ok(Place { start: field(0)?, alignment: field(1)?, size: field(2)? })
    }

    pub(crate) fn move_ring(self, memory: &Memory, index: usize, to: usize) -> Result<(), Error> {
        memory.store32(self.ring_entry(index), to.try_into().map_err(|_| Error::TooSmall)?)
    }

    fn ring_entry(self, index: usize) -> usize {
        self.0 + 28 + 20 * index
    }
}

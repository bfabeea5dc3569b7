//! The MSI-X table, as plain data. The device keeps the pending bits.

use serde::{Deserialize, Serialize};

use super::Control;
use crate::host::Msi;

/// Where the pending bits are in the table's BAR.
pub(super) const PENDING_OFFSET: u64 = 0x800;

const WORDS_IN_ENTRY: usize = 4;
const VECTOR_MASKED: u32 = 1;
const MASKED_ENTRY: [u32; WORDS_IN_ENTRY] = [0, 0, 0, VECTOR_MASKED];

/// One MSI-X vector of a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VectorState {
    /// The message address, which selects the CPU.
    pub address: u64,
    /// The message data, which selects the interrupt vector on that CPU.
    pub data: u32,
    /// The vector's own mask bit.
    pub masked: bool,
    /// The vector's bit in the pending bit array.
    pub pending: bool,
    /// Whether an event is waiting for this vector to be enabled or unmasked.
    pub held: bool,
    /// Whether an event for it would interrupt now.
    pub live: bool,
}

/// Whether a vector can interrupt now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VectorStatus {
    /// MSI-X or bus mastering is off. An event is held, and the pending bit stays clear.
    Off,
    /// The vector or the function is masked. An event is held, and sets the pending bit.
    Masked,
    /// An event is delivered as this message.
    Open(Msi),
}

impl VectorStatus {
    pub(crate) fn msi(self) -> Option<Msi> {
        if let Self::Open(msi) = self { Some(msi) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MsixTable {
    pub(crate) control: Control,
    /// Address low, address high, data, vector control.
    entries: Vec<[u32; WORDS_IN_ENTRY]>,
}

impl MsixTable {
    pub(crate) const BAR_SIZE: u64 = 4096;

    /// A table with every vector masked. `vectors` must be at most 64.
    pub(crate) fn new(vectors: u16) -> Self {
        let entries = vec![MASKED_ENTRY; vectors.into()];
        Self { control: Control::default(), entries }
    }

    /// A table of the same size, in its power-on state.
    pub(super) fn cleared(&self) -> Self {
        Self { control: Control::default(), entries: vec![MASKED_ENTRY; self.len()] }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Each vector's message, and whether its own mask bit is set.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (Msi, bool)> {
        self.entries.iter().map(decode)
    }

    pub(crate) fn status(&self, vector: usize) -> VectorStatus {
        let Control { bus_master, msix_enabled, function_masked, .. } = self.control;
        match self.entries.get(vector).filter(|_| bus_master && msix_enabled).map(decode) {
            None => VectorStatus::Off,
            Some((_, masked)) if function_masked || masked => VectorStatus::Masked,
            Some((msi, _)) => VectorStatus::Open(msi),
        }
    }

    /// Whether a read at `offset` needs the pending bits, which may cost a system call.
    pub(crate) fn shows_pending(offset: u64) -> bool {
        (PENDING_OFFSET..PENDING_OFFSET + 8).contains(&offset)
    }

    /// Whether PCI defines a write of this width and alignment to the table.
    pub(crate) fn takes_write(offset: u64, data: &[u8]) -> bool {
        matches!(data.len(), 4 | 8) && offset.is_multiple_of(data.len() as u64)
    }

    /// Any read within a register works; the rest of the BAR reads as zero.
    pub(crate) fn read(&self, offset: u64, data: &mut [u8], pending: u64) {
        for (at, byte) in (offset..).zip(data) {
            let (register, within) = match at.checked_sub(PENDING_OFFSET) {
                Some(within @ ..8) => (pending, within),
                _ => {
                    (self.entries.as_flattened().get(word_at(at)).map_or(0, |&w| w.into()), at % 4)
                }
            };
            *byte = (register >> (8 * within)).to_le_bytes()[0];
        }
    }

    /// PCI allows aligned writes of 4 and 8 bytes here, and no others.
    pub(crate) fn write(&mut self, offset: u64, data: &[u8]) {
        if !Self::takes_write(offset, data) {
            return;
        }
        let words = self.entries.as_flattened_mut().iter_mut().enumerate().skip(word_at(offset));
        for ((index, word), &new) in words.zip(data.as_chunks().0) {
            let is_control = index % WORDS_IN_ENTRY == WORDS_IN_ENTRY - 1;
            *word = u32::from_le_bytes(new) & if is_control { VECTOR_MASKED } else { !0 };
        }
    }
}

fn decode(&[low, high, data, control]: &[u32; WORDS_IN_ENTRY]) -> (Msi, bool) {
    (Msi { address: u64::from(high) << 32 | u64::from(low), data }, control & VECTOR_MASKED != 0)
}

fn word_at(offset: u64) -> usize {
    usize::try_from(offset / 4).unwrap_or(usize::MAX)
}

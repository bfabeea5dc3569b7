//! The port I/O and MMIO bus: dispatches each guest access to the device at its address.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::host::{Result, Space};
use crate::unanswered::Unanswered;

/// A range of registers. An access may have any width and may run past the range's end.
pub trait Device: Send + Sync {
    /// `data` arrives filled with 0xff, which is what an unimplemented register reads as.
    fn read(&self, offset: u64, data: &mut [u8]) -> Result;
    /// A write that means nothing to the device is ignored, and is not an error.
    fn write(&self, offset: u64, data: &[u8]) -> Result;
}

/// How many addresses where nobody answered are remembered.
const UNANSWERED_KEPT: usize = 8;

/// A BAR hides a fixed device at the same address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Layer {
    Bars,
    Fixed,
}

struct Mapping {
    end: u64,
    /// The address that is offset 0 to the device.
    base: u64,
    device: Arc<dyn Device>,
}

/// The devices of both address spaces.
#[derive(Default)]
pub struct Bus {
    /// By start address.
    mappings: RwLock<BTreeMap<(Layer, Space, u64), Mapping>>,
    /// The one that was used last comes first.
    unanswered: Mutex<VecDeque<Unanswered>>,
}

impl Bus {
    /// Puts `device` at `range` for good. It sees each address as an offset from `base`.
    pub fn insert_fixed(
        &self,
        space: Space,
        range: Range<u64>,
        base: u64,
        device: Arc<dyn Device>,
    ) {
        let mapping = Mapping { end: range.end, base, device };
        self.mappings.write().insert((Layer::Fixed, space, range.start), mapping);
    }

    /// Puts a BAR at a range that the caller knows to be free of other BARs.
    pub(crate) fn insert_bar(&self, space: Space, range: Range<u64>, device: Arc<dyn Device>) {
        let mapping = Mapping { end: range.end, base: range.start, device };
        self.mappings.write().insert((Layer::Bars, space, range.start), mapping);
    }

    pub(crate) fn remove_bar(&self, space: Space, start: u64) {
        self.mappings.write().remove(&(Layer::Bars, space, start));
    }

    /// Reads all ones where no device answers.
    pub fn read(&self, space: Space, address: u64, data: &mut [u8]) -> Result {
        data.fill(0xff);
        match self.find(space, address) {
            Some((device, offset)) => device.read(offset, data)?,
            None => self.note_unanswered(space, address, |it| it.reads += 1),
        }
        Ok(())
    }

    /// Does nothing where no device answers.
    pub fn write(&self, space: Space, address: u64, data: &[u8]) -> Result {
        match self.find(space, address) {
            Some((device, offset)) => device.write(offset, data)?,
            None => self.note_unanswered(space, address, |it| it.writes += 1),
        }
        Ok(())
    }

    /// The last few addresses where no device answered, the latest first.
    pub fn unanswered(&self) -> Vec<Unanswered> {
        self.unanswered.lock().iter().cloned().collect()
    }

    /// Starts that list anew.
    pub fn forget_unanswered(&self) {
        self.unanswered.lock().clear();
    }

    fn note_unanswered(&self, space: Space, address: u64, count: fn(&mut Unanswered)) {
        let (mut list, is_port) = (self.unanswered.lock(), space == Space::Ports);
        let known = list.iter().position(|it| (it.is_port, it.address) == (is_port, address));
        let known = known.and_then(|index| list.remove(index));
        let mut entry = known.unwrap_or(Unanswered { is_port, address, reads: 0, writes: 0 });
        count(&mut entry);
        list.truncate(UNANSWERED_KEPT - 1);
        list.push_front(entry);
    }

    /// Returns the device at `address` and the offset into it. The lock is released before the
    /// device is called, because a device may block or move a BAR.
    fn find(&self, space: Space, address: u64) -> Option<(Arc<dyn Device>, u64)> {
        let mappings = self.mappings.read();
        [Layer::Bars, Layer::Fixed].into_iter().find_map(|layer| {
            let (_, it) =
                mappings.range((layer, space, 0)..=(layer, space, address)).next_back()?;
            (address < it.end).then(|| (it.device.clone(), address - it.base))
        })
    }
}

/// The value of an access of up to 8 bytes.
pub(crate) fn value_of(data: &[u8]) -> u64 {
    data.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte))
}

/// The value of an aligned 4-byte access, the only kind that most registers take.
pub(crate) fn aligned_word(offset: u64, data: &[u8]) -> Option<u32> {
    data.try_into().ok().filter(|_| offset.is_multiple_of(4)).map(u32::from_le_bytes)
}

//! A guest's memory by physical address, for those who look in from outside.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tandem_link::SharedMemory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::slots::Slots;

/// A boot's RAM and shared memory. Devices' registers are not here, since reading one can change it.
#[derive(Clone, Copy)]
pub struct PhysicalMemory<'a>(pub(crate) &'a Slots);

impl PhysicalMemory<'_> {
    /// False if the range is not all in one memory.
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        match self.shared_at(address, into.len()) {
            Some((memory, offset)) => memory.file().read_exact_at(into, offset).is_ok(),
            None => self.0.ram.read_slice(into, GuestAddress(address)).is_ok(),
        }
    }

    /// False if the range is not all in one memory.
    pub fn write(&self, address: u64, bytes: &[u8]) -> bool {
        match self.shared_at(address, bytes.len()) {
            Some((memory, offset)) => memory.file().write_all_at(bytes, offset).is_ok(),
            None => self.0.ram.write_slice(bytes, GuestAddress(address)).is_ok(),
        }
    }

    /// Where there is memory, the RAM first.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let ram = self.0.ram.iter().map(|it| it.start_addr().0..it.start_addr().0 + it.len());
        let mapped = self.0.mapped.lock();
        ram.chain(mapped.values().map(|(start, memory)| *start..start + memory.size())).collect()
    }

    /// Shared memory is reached through its file, which another program may have cut short.
    fn shared_at(&self, address: u64, length: usize) -> Option<(Arc<SharedMemory>, u64)> {
        self.0.mapped.lock().values().find_map(|(start, memory)| {
            let offset = address.checked_sub(*start)?;
            (offset.checked_add(length as u64)? <= memory.size()).then(|| (memory.clone(), offset))
        })
    }
}

//! Saving a VM's RAM, and putting back the pages that have changed since.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use kvm_bindings::KVM_MEM_LOG_DIRTY_PAGES;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_devices::host::Result;
use tandem_devices::ram::{DirtyLog, PAGE};
use tandem_os::Context;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, VolatileMemory};

use super::slots::{SPARE_SLOT, Slots};
use crate::arch;
use crate::memory::{self, Pages};

/// Each region's content. A remote processor has none here, since its RAM is its link's memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRam(Vec<Pages>);

type Region = GuestRegionMmap<DirtyLog>;

/// Saves and restores a VM's RAM. Do either only while no vCPU and no device runs.
pub(crate) struct RamSaver {
    slots: Arc<Slots>,
    /// The copy of the RAM since which its changes are logged.
    base: Mutex<Option<Arc<SavedRam>>>,
}

impl RamSaver {
    pub(super) fn new(slots: Arc<Slots>) -> Self {
        Self { slots, base: Mutex::default() }
    }

    pub(crate) fn save(&self) -> Result<Arc<SavedRam>> {
        let save = |((_, region), used): ((_, &Region), _)| Pages::save(bytes_of(region), used);
        let regions = self.own_regions().zip(memory::used_pages(&self.slots.ram)).map(save);
        let saved = Arc::new(SavedRam(regions.collect::<Result<_>>()?));
        self.log_changes_from(&saved)?;
        Ok(saved)
    }

    pub(crate) fn restore(&self, saved: &Arc<SavedRam>) -> Result {
        let regions = self.own_regions().zip(&saved.0);
        if self.base.lock().as_ref().is_some_and(|base| Arc::ptr_eq(base, saved)) {
            for ((slot, region), pages) in regions {
                pages.put_back(bytes_of(region), self.take_changes(slot, region)?)?;
                log_of(region).take();
            }
        } else {
            for (((_, region), pages), used) in regions.zip(memory::used_pages(&self.slots.ram)) {
                pages.put_back_all(bytes_of(region), used)?;
            }
            self.log_changes_from(saved)?;
        }
        if arch::shadows_page_tables() { self.drop_shadow_page_tables() } else { Ok(()) }
    }

    /// Logs the pages that have lost their content by being given back to the host. A guest gives back
    /// most of its RAM, and those that were zeroes anyway must not be touched by a restore.
    pub(super) fn log_discarded(&self, address: u64, length: usize) {
        let Some(base) = &*self.base.lock() else { return };
        for ((_, region), pages) in self.own_regions().zip(&base.0) {
            let offset = address.checked_sub(region.start_addr().0);
            if let Some(offset) = offset.and_then(|it| usize::try_from(it).ok()) {
                let lost = pages.kept_among(offset / PAGE..offset.saturating_add(length) / PAGE);
                lost.iter().for_each(|page| log_of(region).mark_dirty(page * PAGE, PAGE));
            }
        }
    }

    /// The regions that no link shares, each with its slot.
    fn own_regions(&self) -> impl Iterator<Item = (u32, &Region)> {
        (0..).zip(self.slots.ram.iter()).filter(|(_, region)| region.file_offset().is_none())
    }

    fn log_changes_from(&self, saved: &Arc<SavedRam>) -> Result {
        let mut base = self.base.lock();
        let is_logging = base.take().is_some();
        for (slot, region) in self.own_regions() {
            if !is_logging {
                self.slots.map_ram(slot, region, KVM_MEM_LOG_DIRTY_PAGES)?;
            }
            self.take_changes(slot, region)?;
        }
        *base = Some(saved.clone());
        Ok(())
    }

    /// The pages that the guest, KVM or a device has written since the last call.
    fn take_changes(&self, slot: u32, region: &Region) -> Result<BTreeSet<usize>> {
        let words =
            self.slots.fd.get_dirty_log(slot, region.size()).context("read the dirty log")?;
        let mut pages = log_of(region).take();
        // Most of the log is zeroes, and a comparison of many words at once skips them quickly.
        let chunks = words.chunks(64).enumerate().filter(|(_, it)| *it != &[0; 64][..it.len()]);
        let words = chunks.flat_map(|(chunk, words)| (chunk * 64..).zip(words));
        for (index, word) in words.filter(|(_, word)| **word != 0) {
            pages.extend((0..64).filter(|bit| word >> bit & 1 != 0).map(|bit| index * 64 + bit));
        }
        Ok(pages)
    }

    /// KVM sees the guest's writes to its page tables, but not ours. It forgets all that it has derived
    /// from them only when a slot is removed.
    fn drop_shadow_page_tables(&self) -> Result {
        let region = self.slots.ram.iter().next().ok_or(io::Error::from(io::ErrorKind::NotFound));
        let host = region.context("find the guest's RAM")?.as_ptr() as u64;
        [PAGE as u64, 0].into_iter().try_for_each(|size| {
            // SAFETY: the page is the guest's own, and outlives the VM.
            unsafe { self.slots.set_slot(SPARE_SLOT, arch::UNUSED_PAGE, size, host, 0) }
        })
    }
}

fn log_of(region: &Region) -> &DirtyLog {
    vm_memory::MmapRegion::bitmap(region)
}

fn bytes_of(
    region: &Region,
) -> vm_memory::VolatileSlice<'_, vm_memory::bitmap::RefSlice<'_, DirtyLog>> {
    VolatileMemory::as_volatile_slice(&**region)
}

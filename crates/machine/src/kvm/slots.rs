//! A VM's memory slots, and the memory behind them.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use parking_lot::Mutex;
use tandem_devices::host::Result;
use tandem_devices::ram::{DirtyLog, Ram};
use tandem_link::SharedMemory;
use tandem_os::Context;
use tandem_spec::Error;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

/// Slots below this one are for RAM.
pub(super) const SPARE_SLOT: u32 = 7;
const FIRST_DEVICE_SLOT: u32 = 8;

pub(crate) struct Slots {
    // Fields drop in order, so the VM closes before the memory behind its slots is unmapped.
    pub(super) fd: VmFd,
    pub(super) ram: Ram,
    /// By slot: the guest address, and the memory there.
    pub(super) mapped: Mutex<BTreeMap<u32, (u64, Arc<SharedMemory>)>>,
}

impl Slots {
    /// Maps each region of `ram` into the VM.
    pub(super) fn new(fd: VmFd, ram: Ram) -> Result<Self> {
        let slots = Self { fd, ram, mapped: Mutex::default() };
        (0..).zip(slots.ram.iter()).try_for_each(|(slot, it)| slots.map_ram(slot, it, 0))?;
        Ok(slots)
    }

    /// `region` must be one of this VM's.
    pub(super) fn map_ram(
        &self,
        slot: u32,
        region: &GuestRegionMmap<DirtyLog>,
        flags: u32,
    ) -> Result {
        let (guest, host) = (region.start_addr().0, region.as_ptr() as u64);
        // SAFETY: `self.ram` keeps the region mapped for longer than `self.fd` is open.
        unsafe { self.set_slot(slot, guest, region.len(), host, flags) }
    }

    pub(super) fn map(&self, address: u64, memory: &Arc<SharedMemory>) -> Result {
        let mut mapped = self.mapped.lock();
        let slot = (FIRST_DEVICE_SLOT..u32::MAX).find(|slot| !mapped.contains_key(slot));
        let slot = slot.unwrap_or(u32::MAX);
        // SAFETY: `mapped` keeps `memory` alive until the slot is emptied or the VM is closed.
        unsafe { self.set_slot(slot, address, memory.size(), memory.host_address(), 0) }?;
        mapped.insert(slot, (address, memory.clone()));
        Ok(())
    }

    pub(super) fn unmap(&self, address: u64) -> Result {
        let mut mapped = self.mapped.lock();
        if let Some((&slot, _)) = mapped.iter().find(|(_, (at, _))| *at == address) {
            // SAFETY: an empty slot gives the guest nothing.
            unsafe { self.set_slot(slot, address, 0, 0, 0) }?;
            mapped.remove(&slot);
        }
        Ok(())
    }

    /// The error for a vCPU that has used a page which the host could not give it.
    pub(super) fn why_unbacked(&self) -> Option<Error> {
        self.mapped
            .lock()
            .values()
            .find_map(|(_, it)| it.why_unbacked())
            .map(SharedMemory::unbacked)
    }

    /// A size of zero empties the slot.
    ///
    /// # Safety
    ///
    /// The guest gets to write the host's range: it must stay mapped, and hold no Rust values,
    /// until the slot is emptied or no vCPU runs any more.
    pub(super) unsafe fn set_slot(
        &self,
        slot: u32,
        guest: u64,
        size: u64,
        host: u64,
        flags: u32,
    ) -> Result {
        let region = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: guest,
            memory_size: size,
            userspace_addr: host,
        };
        // SAFETY: the caller vouches for the range.
        unsafe { self.fd.set_user_memory_region(region) }.context("map memory into the guest")
    }
}

//! A channel's shared memory, as a range of addresses.

use core::ptr::NonNull;
use core::sync::atomic::{self, AtomicU32, Ordering};

use crate::error::Error;
use crate::layout::{Half, Side};
use crate::memory::Memory;

/// The shared memory of one channel. Zeroed memory is an empty queue.
#[derive(Debug)]
pub struct Region {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: the memory belongs to no thread; `new` asks that it be open to concurrent writes.
unsafe impl Send for Region {}

impl Region {
    /// The `size` bytes at `start`, which is best aligned to 128.
    ///
    /// # Safety
    ///
    /// They must stay mapped, readable and writable for as long as the region or its queue lives.
    /// No Rust reference may point into them, since the other end writes at any time.
    pub unsafe fn new(start: *mut u8, size: usize) -> Result<Self, Error> {
        Half::both(size, Side::Zero)?;
        let start = NonNull::new(start).filter(|start| start.addr().get().is_multiple_of(8));
        start.map(|start| Self { start, size }).ok_or(Error::BadRegion)
    }

    /// The usual place of `channel`, 0 to 7: that eighth of a link's whole memory.
    pub fn channel(self, channel: usize) -> Result<Self, Error> {
        let size = self.size / 8;
        if channel >= 8 {
            return Err(Error::BadRegion);
        }
        // SAFETY: the eighth lies within `self`, for which the caller of `new` made the same
        // promise.
        unsafe { Self::new(self.start.as_ptr().add(channel * size), size) }
    }

    /// Makes this an empty queue, whatever it held. Neither end may have it open.
    pub fn wipe(&self) {
        if let Ok(halves) = Half::both(self.size, Side::Zero) {
            for half in halves {
                half.wipe(self);
            }
        }
    }

    /// A pointer to `length` bytes at `offset`. Offsets from the peer are checked where they are
    /// read; the assertion is a second line of defence.
    #[inline]
    pub(crate) fn bytes(&self, offset: u32, length: usize) -> *mut u8 {
        assert!(length <= self.size && offset as usize <= self.size - length);
        self.start.as_ptr().wrapping_add(offset as usize)
    }

    #[inline]
    fn word(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: the word is within the region and aligned, and the region outlives the borrow.
        unsafe { AtomicU32::from_ptr(self.bytes(offset & !3, 4).cast()) }
    }
}

impl Memory for Region {
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn load(&self, offset: u32, order: Ordering) -> u32 {
        u32::from_le(self.word(offset).load(order))
    }

    #[inline]
    fn store(&self, offset: u32, value: u32, order: Ordering) {
        self.word(offset).store(value.to_le(), order);
    }

    #[inline]
    fn barrier(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[cfg(all(target_arch = "x86_64", not(miri)))]
    #[inline]
    fn prepare_to_write(&self, offset: u32) {
        let address = self.start.as_ptr().wrapping_add(offset as usize);
        // SAFETY: a prefetch changes no memory, and never faults.
        unsafe {
            core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}

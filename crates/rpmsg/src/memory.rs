//! The shared memory. Each access is checked, since most offsets come from the other end.

use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use crate::error::Error;

const OUTSIDE: Error = Error::Corrupt("an address is outside the memory");

/// What the parsers need of the shared memory. An observer of the link can supply its own.
pub trait ReadMemory {
    /// Fills `into` from `offset`.
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error>;

    /// Reads a little-endian word.
    fn load32(&self, offset: usize) -> Result<u32, Error> {
        let mut bytes = [0; 4];
        self.read(offset, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    /// Reads a 32-bit offset or length.
    fn load_size(&self, offset: usize) -> Result<usize, Error> {
        self.load32(offset).map(|value| value as usize)
    }
}

/// A function that fills its second argument from that offset, or returns false.
impl<F: Fn(usize, &mut [u8]) -> bool> ReadMemory for F {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        if self(offset, into) { Ok(()) } else { Err(OUTSIDE) }
    }
}

/// All of a link's shared memory.
#[derive(Debug)]
pub struct Memory {
    start: *mut u8,
    size: usize,
}

// SAFETY: the memory belongs to no thread; `new` asks that it be open to concurrent writes.
unsafe impl Send for Memory {}

macro_rules! accessors {
    ($($load:ident, $store:ident: $number:ty, $atomic:ty;)*) => {$(
        pub(crate) fn $load(&self, offset: usize) -> Result<$number, Error> {
            // SAFETY: `number` has checked the bounds and the alignment.
            Ok(<$number>::from_le(unsafe { <$atomic>::from_ptr(self.number(offset)?) }.load(Acquire)))
        }

        pub(crate) fn $store(&self, offset: usize, value: $number) -> Result<(), Error> {
            // SAFETY: as for the load.
            unsafe { <$atomic>::from_ptr(self.number(offset)?) }.store(value.to_le(), Release);
            Ok(())
        }
    )*};
}

impl Memory {
    /// The `size` bytes at `start`. As for any PCI BAR, `size` must be a power of two from 4 KiB.
    ///
    /// # Safety
    ///
    /// They must stay mapped, readable and writable for as long as this or its bus lives. No Rust
    /// reference may point to the parts that the bus uses, since the other end writes at any time.
    pub unsafe fn new(start: *mut u8, size: usize) -> Result<Self, Error> {
        if size.is_power_of_two() && size >= 4096 {
            Ok(Self { start, size })
        } else {
            Err(Error::TooSmall)
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    accessors! {
        load8, store8: u8, AtomicU8;
        load16, store16: u16, AtomicU16;
        load32, store32: u32, AtomicU32;
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: as in `read`.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    pub(crate) fn clear(&self, offset: usize, length: usize) -> Result<(), Error> {
        // SAFETY: the range is in the memory.
        unsafe { self.range(offset, length)?.write_bytes(0, length) };
        Ok(())
    }

    pub(crate) fn range(&self, offset: usize, length: usize) -> Result<*mut u8, Error> {
        if length > self.size || offset > self.size - length {
            return Err(OUTSIDE);
        }
        Ok(self.start.wrapping_add(offset))
    }

    fn number<T>(&self, offset: usize) -> Result<*mut T, Error> {
        let at = self.range(offset, size_of::<T>())?.cast::<T>();
        if at.is_aligned() { Ok(at) } else { Err(Error::Corrupt("an address is misaligned")) }
    }
}

impl ReadMemory for Memory {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let from = self.range(offset, into.len())?;
        // SAFETY: the range is in the memory, where no reference such as `into` points.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn load32(&self, offset: usize) -> Result<u32, Error> {
        // The inherent method, which is atomic.
        Self::load32(self, offset)
    }
}

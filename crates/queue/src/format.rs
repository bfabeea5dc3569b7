//! The version of the memory layout, and its fixed sizes.

/// The version of the memory layout.
pub const VERSION: u32 = 1;

/// Each side has a control block of this size, which it alone writes.
pub(crate) const CONTROL: u32 = 256;
pub(crate) const CACHE_LINE: u32 = 64;
pub(crate) const LARGEST_RING: u32 = 1 << 30;
pub(crate) const MIN_REGION_SIZE: u32 = 2 * (CONTROL + CACHE_LINE);

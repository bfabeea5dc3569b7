//! Access to a channel's shared memory.

use core::sync::atomic::Ordering;

/// Atomic access to the shared memory. It is a trait so that a model checker can replace it.
pub(crate) trait Memory {
    fn size(&self) -> usize;
    fn load(&self, offset: u32, order: Ordering) -> u32;
    fn store(&self, offset: u32, value: u32, order: Ordering);
    /// A full barrier: orders earlier stores before later loads.
    fn barrier(&self);
    /// Prefetches a cache line for writing. It is only a hint, so `offset` may be out of range.
    fn prepare_to_write(&self, _offset: u32) {}
}

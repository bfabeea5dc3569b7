//! What the host can do with any device, apart from the guest's accesses.

use std::fmt::Debug;

use crate::host::Result;

/// Resets, pauses and resumes a device. Call these only while no vCPU runs.
pub trait Lifecycle: Send + Sync {
    /// Returns the device to its state at power-on. Interrupts that were held are dropped.
    ///
    /// A restart makes new devices, so it resets only the old mailboxes and ivshmem devices, to detach
    /// their irqfds. The others have it so that tests and fuzzers can check any device against its
    /// power-on state.
    fn reset(&self) -> Result;

    /// Finishes the work in progress and takes no more. From then on the device neither interrupts
    /// the guest nor writes to its memory; what arrives meanwhile waits, except that KVM may still
    /// deliver a peer's signal. A device that acts only when the guest accesses it has nothing to do
    /// here.
    fn quiesce(&self) -> Result {
        Ok(())
    }

    /// Ends [`Self::quiesce`], and does the work that has waited.
    fn resume(&self) -> Result {
        Ok(())
    }
}

/// Saves and restores a device's state. Call these only while it is quiesced.
pub trait Snapshot: Lifecycle {
    /// Plain data. Counters and the link's memory are not part of it.
    type State: Clone + Debug + PartialEq;

    /// Returns the state, without changing anything that the guest can see.
    fn save(&self) -> Self::State;

    /// `state` must come from a device that was made with the same arguments.
    fn restore(&self, state: &Self::State) -> Result;
}

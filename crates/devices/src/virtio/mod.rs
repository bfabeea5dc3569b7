//! Virtio 1 devices on PCI.

mod balloon;
mod console;
mod pci;
mod queues;
mod share;
mod share_guard;

pub use balloon::VirtioBalloon;
pub use console::VirtioConsole;
pub use pci::{VirtioPci, VirtioSnapshot};
pub use queues::Queues;
pub use share::VirtioShare;
pub use share_guard::GuardedServer;

/// The part of a virtio device that never changes.
pub struct Identity {
    /// Virtio's number for this kind of device.
    kind: u32,
    /// The PCI class and subclass.
    class: u16,
    /// The features below bit 32.
    features: u32,
    /// Read-only.
    config: Vec<u8>,
}

/// What lies behind the transport.
pub trait Backend: Send + Sync {
    /// Asked once.
    fn identity(&self) -> Identity;
    /// The queues that it serves.
    fn queues(&self) -> &Queues;
    /// The guest has put buffers into a queue. Runs on a vCPU's thread, and must not wait.
    fn notified(&self);
    /// Waits until each request that it has taken from a queue is completed.
    fn finish_requests(&self) {}
    /// The messages for the guest that wait for a buffer. A backend has no other state to save.
    fn unsent(&self) -> Vec<Vec<u8>> {
        Vec::new()
    }
    /// Puts back what [`Self::unsent`] returned.
    fn set_unsent(&self, _messages: &[Vec<u8>]) {}
}

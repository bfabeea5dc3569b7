//! Virtio 1 devices on PCI.

mod balloon;
mod console;
mod pci;
mod queues;
mod share;
mod share_guard;

pub use balloon::VirtioBalloon;
pub use console::VirtioConsole;
pub use pci::VirtioPci;
pub use queues::Queues;
pub use share::VirtioShare;
pub use share_guard::GuardedServer;

/// The part of a virtio device that never changes.
pub struct Identity {
    /// Virtio's number for this kind of device.
    kind: u16,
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
}

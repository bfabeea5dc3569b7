//! Virtio 1 devices on PCI.

mod balloon;
mod buffers;
mod common_config;
mod console;
mod pci;
mod queues;
mod share;
mod share_server;
mod window;

use std::collections::VecDeque;
use std::sync::Arc;

pub use balloon::VirtioBalloon;
pub use console::VirtioConsole;
pub use pci::{VirtioPci, VirtioSnapshot};
pub use queues::Queues;
use serde::{Deserialize, Serialize};
pub use share::VirtioShare;
use share_server::Session;
pub use share_server::ShareServer;
use tandem_os::EventFlag;

/// The part of a virtio device that never changes.
pub struct Identity {
    /// The virtio device ID.
    kind: u32,
    /// The PCI class and subclass.
    class: u16,
    /// The device's feature bits 0 to 31.
    features: u32,
    /// The device-specific configuration, which the guest can only read.
    config: Vec<u8>,
}

/// The device-specific half of a virtio device. [`VirtioPci`] is its transport.
pub trait Backend: Send + Sync {
    /// The device's ID, features and configuration. The transport calls this once.
    fn identity(&self) -> Identity;
    /// The queues that it serves.
    fn queues(&self) -> &Queues;
    /// The guest has put buffers into a queue. Runs on a vCPU's thread, and must not wait.
    fn notified(&self);
    /// The flag that [`Self::notified`] raises, if that is all it does. KVM can then raise it without an exit.
    fn doorbell(&self) -> Option<&Arc<EventFlag>> {
        None
    }
    /// Waits until each request that it has taken from a queue is completed.
    fn finish_requests(&self) {}
    /// What it holds beside its queues.
    fn save(&self) -> BackendState {
        BackendState::default()
    }
    /// Puts back what [`Self::save`] returned. The default state is that of a reset.
    fn restore(&self, _saved: &BackendState) {}
}

/// What a [`Backend`] holds beside its queues.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackendState {
    /// A console's messages that wait for a buffer.
    unsent: VecDeque<Vec<u8>>,
    /// A share's files.
    session: Session,
}

//! QEMU's `ivshmem-doorbell`: many peers on one memory, through a server.

mod broker;
mod peer;

use std::path::PathBuf;

pub use broker::{Broker, BrokerBuilder};
pub use peer::{IvshmemActivity, IvshmemPeer};
use tandem_machine::IvshmemConfig;

use crate::Mode;

/// A client of an ivshmem server: a [`Broker`], or QEMU's.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ivshmem(pub(crate) IvshmemConfig);

impl Ivshmem {
    /// The server at `socket`, with one vector.
    pub fn socket(path: impl Into<PathBuf>) -> Self {
        Self(IvshmemConfig { socket: path.into(), vectors: 1, mode: Mode::default() })
    }

    /// 1 to 64 vectors. Those that the server does not give stay silent, and those past this number
    /// can be neither received nor rung.
    pub fn vectors(mut self, count: u16) -> Self {
        self.0.vectors = count;
        self
    }

    /// The way that interrupts take; [`Mode::Both`] by default. The guest sees no difference.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.0.mode = mode;
        self
    }
}

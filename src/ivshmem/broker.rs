//! An ivshmem server.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use tandem_link::ivshmem::{self, BrokerOptions};
use tandem_sandbox::{Access, Grant, Sandbox};
use tandem_spec::{Error, ErrorKind};

use crate::confinement::Confinement;

/// An ivshmem server on a thread, for up to 256 Tandem and QEMU clients of this user.
///
/// Dropping it removes the socket. Its clients go on with the peers that they have.
pub struct Broker(ivshmem::Broker, Option<Confinement>);

/// Describes a [`Broker`]; made by [`Broker::builder`].
#[derive(Clone)]
#[must_use]
pub struct BrokerBuilder {
    socket: PathBuf,
    options: BrokerOptions,
    sandbox: bool,
}

impl Broker {
    /// Begins to describe a broker that listens at `socket`.
    pub fn builder(socket: impl Into<PathBuf>) -> BrokerBuilder {
        BrokerBuilder { socket: socket.into(), options: BrokerOptions::default(), sandbox: false }
    }

    /// The number of clients now.
    pub fn peers(&self) -> usize {
        self.0.peers()
    }

    /// With [`BrokerBuilder::sandbox`], tells of a forbidden call.
    pub fn confinement(&self) -> Option<&Confinement> {
        self.1.as_ref()
    }
}

impl BrokerBuilder {
    /// The size of the memory, a power of two from 4 KiB to 64 GiB; 4 MiB by default.
    pub fn shm_bytes(mut self, size: u64) -> Self {
        self.options.shm_size = Some(size);
        self
    }

    /// Each peer's vectors, 1 to 64; one by default. The broker holds a descriptor for each.
    pub fn vectors(mut self, count: u16) -> Self {
        self.options.vectors = count;
        self
    }

    /// Keeps the memory in this file, for other programs to map. One that exists keeps its content
    /// and its size, and the file stays after the broker.
    pub fn memory_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.memory_file = Some(path.into());
        self
    }

    /// Calls `report` on the broker's thread at the first of each run of refused clients.
    pub fn on_refusal(mut self, report: impl Fn(Error) + Send + Sync + 'static) -> Self {
        self.options.on_refusal =
            Arc::new(move |why| report(Error::from_cause(ErrorKind::LinkRefused, why)));
        self
    }

    /// Confines the broker's thread, as [`Builder::sandbox`](crate::Builder::sandbox) does a guest's.
    pub fn sandbox(mut self, is_on: bool) -> Self {
        self.sandbox = is_on;
        self
    }

    pub(crate) fn grants(&self) -> Vec<Grant> {
        let memory =
            self.options.memory_file.clone().map(|path| Grant(path, Access::WritePrivately));
        memory.into_iter().chain([Grant(self.socket.clone(), Access::Socket)]).collect()
    }

    /// Clients can connect when this returns.
    pub fn start(&self) -> Result<Broker, Error> {
        let sandbox = self.sandbox.then(|| Sandbox::new(&self.grants())).transpose()?;
        let start = || ivshmem::Broker::start(&self.socket, self.options.clone());
        let started = sandbox.clone().map_or_else(start, |sandbox| sandbox.around(start));
        let subject = format!("broker {}", self.socket.display());
        let broker = started.map_err(|error| Error::from(error).about(subject))?;
        Ok(Broker(broker, sandbox.map(Confinement)))
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("peers", &self.peers()).finish()
    }
}

impl fmt::Debug for BrokerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerBuilder").field("socket", &self.socket).finish_non_exhaustive()
    }
}

//! QEMU's `ivshmem-doorbell`: many peers on one memory, through a server.

mod broker;
mod peer;

use std::fmt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use broker::{Broker, BrokerBuilder};
pub use peer::{IvshmemActivity, IvshmemPeer};
use tandem_link::JoinDeadline;
use tandem_link::ivshmem::{Client, Connection};
use tandem_sandbox::{Access, Grant};
use tandem_spec::{IvshmemSpec, Mode};

/// How a client reaches its server.
#[derive(Clone, Debug)]
pub(crate) enum Server {
    Socket(PathBuf),
    /// A system's link of this name, over a connection that the system has made. The join takes it.
    Connected(String, Arc<Mutex<Option<UnixStream>>>),
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(f, "ivshmem {}", path.display()),
            Self::Connected(name, _) => write!(f, "link {name}"),
        }
    }
}

/// A client of an ivshmem server: a [`Broker`], or QEMU's.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ivshmem {
    pub(crate) place: Server,
    pub(crate) vectors: u16,
    pub(crate) mode: Mode,
}

impl Ivshmem {
    /// The server at `socket`, with one vector.
    pub fn socket(path: impl Into<PathBuf>) -> Self {
        Self { place: Server::Socket(path.into()), vectors: 1, mode: Mode::default() }
    }

    /// 1 to 64 vectors. Those that the server does not give stay silent, and those past this number
    /// can be neither received nor rung.
    pub fn vectors(mut self, count: u16) -> Self {
        self.vectors = count;
        self
    }

    /// The way that interrupts take; [`Mode::Both`] by default. The guest sees no difference.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// `mode` holds if `spec` names none.
    pub(crate) fn from_spec(spec: &IvshmemSpec, mode: Mode) -> Self {
        Self::socket(&spec.socket).vectors(spec.vectors).mode(spec.mode.unwrap_or(mode))
    }

    pub(crate) fn join(&self, deadline: JoinDeadline) -> Result<Connection, tandem_link::Error> {
        match &self.place {
            Server::Socket(path) => Client::join(path, self.vectors, deadline),
            Server::Connected(_, stream) => match stream.lock().ok().and_then(|mut it| it.take()) {
                Some(stream) => Client::over(stream, self.vectors, deadline),
                None => Err(tandem_link::Error::Protocol("it hung up")),
            },
        }
    }

    /// What joining it needs in a sandbox.
    pub(crate) fn grant(&self) -> Grant {
        match &self.place {
            Server::Socket(path) => Grant(path.clone(), Access::Connect),
            Server::Connected(..) => Grant(PathBuf::new(), Access::SocketPair),
        }
    }
}

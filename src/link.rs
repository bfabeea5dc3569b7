use std::path::PathBuf;

use tandem_link::{LocalLink, Request};
use tandem_machine::{LinkConfig, Meeting};

use crate::Mode;

/// One of a link's two ends. A guest reads its side from the CFG register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Side 0, which the first end takes unless it names the other.
    Zero,
    /// Side 1.
    One,
}

/// Where two ends meet, and this end's options.
///
/// The ends may start in any order, and either may leave and be replaced. Clones name the same
/// link, so give each guest one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Link(pub(crate) LinkConfig);

impl Link {
    /// The link at a UNIX socket, for ends in any of this user's processes.
    pub fn socket(path: impl Into<PathBuf>) -> Self {
        Self::at(Meeting::Socket(path.into()))
    }

    /// A new link within this process, with no socket.
    pub fn local() -> Self {
        Self::at(Meeting::Local(LocalLink::default()))
    }

    fn at(meeting: Meeting) -> Self {
        Self(LinkConfig { meeting, mode: Mode::default(), request: Request::default() })
    }

    /// This end's mode; [`Mode::Both`] by default.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.0.mode = mode;
        self
    }

    /// The size of the shared memory: a power of two from 4 KiB to 64 GiB.
    ///
    /// By default a first end makes 2 MiB, and a second takes what is there. A second end that
    /// names another size is refused.
    pub fn shm_bytes(mut self, size: u64) -> Self {
        self.0.request.shm_size = Some(size);
        self
    }

    /// Insists on a side. The end is refused if that side is taken.
    pub fn side(mut self, side: Side) -> Self {
        self.0.request.side = tandem_link::Side::from_index(side as u32);
        self
    }
}

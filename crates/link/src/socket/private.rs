//! UNIX sockets that only their owner can use, for protocols other than the mailbox link's.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::SocketFlags;
use tandem_os::{Context, EventFlag, await_readable};

use super::path::{Listener, PathState, SocketPath};
use super::wire;
use crate::deadline::JoinDeadline;
use crate::error::Error;

/// A listening socket that follows the same rules as a link's: only its owner can connect, it never
/// replaces a live socket or another kind of file, and it is removed when dropped.
pub struct PrivateListener(Listener);

impl PrivateListener {
    /// Listens at `path`.
    pub fn bind(path: &Path) -> Result<Self, Error> {
        match SocketPath::new(path)?.connect_or_listen(JoinDeadline::new(None, &[])) {
            Ok(PathState::Listening(listener)) => Ok(Self(listener)),
            Ok(_) | Err(Error::NotAMailbox) => Err(Error::InUse),
            Err(error) => Err(error),
        }
    }

    /// Waits for a connection from a process of this user. Returns `None` once `stop` is raised.
    pub fn accept(&self, stop: &EventFlag) -> Result<Option<UnixStream>, Error> {
        while !stop.is_raised() {
            await_readable([self.0.as_fd(), stop.as_fd()], None).context("wait")?;
            if let Some(stream) = self.try_accept()? {
                return Ok(Some(stream));
            }
        }
        Ok(None)
    }

    /// Accepts a waiting connection, if there is one and it comes from a process of this user.
    pub fn try_accept(&self) -> Result<Option<UnixStream>, Error> {
        match rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC).map(UnixStream::from) {
            Ok(stream) => Ok(wire::check_user(&stream).is_ok().then_some(stream)),
            Err(rustix::io::Errno::AGAIN) => Ok(None),
            Err(errno) => Err(errno).context("accept a caller")?,
        }
    }
}

impl Drop for PrivateListener {
    fn drop(&mut self) {
        self.0.refuse_callers();
    }
}

impl AsFd for PrivateListener {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Connects to a [`PrivateListener`] of this user's.
pub fn connect_private(path: &Path) -> Result<UnixStream, Error> {
    let stream = SocketPath::new(path)?.connect_once_settled().context("connect")?;
    wire::check_user(&stream)?;
    stream.set_nonblocking(false).context("connect")?;
    Ok(stream)
}

//! The socket's name in the file system: who gets to bind it, and who removes it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use tandem_os::{Context, EventFlag};

use crate::deadline::JoinDeadline;
use crate::error::Error;

const BACKLOG: i32 = 128;

/// What [`SocketPath::connect_or_listen`] found at the path.
pub(super) enum PathState {
    /// Nobody was listening, so this end now listens there.
    Listening(Listener),
    /// Another process listens there, and this is the connection to it.
    Connected(UnixStream),
    /// Another process listens there, but its accept backlog is full.
    BacklogFull,
}

/// A socket's path. It is absolute, so that changing the working folder does not affect it.
#[derive(Clone)]
pub(super) struct SocketPath(PathBuf);

impl SocketPath {
    pub(super) fn new(path: &Path) -> Result<Self, Error> {
        Ok(Self(std::path::absolute(path).context("resolve the path")?))
    }

    pub(super) fn connect_or_listen(&self, deadline: JoinDeadline) -> Result<PathState, Error> {
        if self.0.metadata().is_ok_and(|file| !file.file_type().is_socket()) {
            return Err(Error::NotASocket);
        }
        let reserve_fd = ReserveFd::new()?;
        let _lock = PathLock::take(&self.0, deadline)?;
        match self.connect() {
            Ok(stream) => return Ok(PathState::Connected(stream)),
            Err(Errno::AGAIN) => return Ok(PathState::BacklogFull),
            Err(Errno::PROTOTYPE) => return Err(Error::NotAMailbox),
            Err(Errno::NOENT | Errno::CONNREFUSED) => self.remove_stale()?,
            Err(errno) => Err(errno).context("connect to the socket")?,
        }
        match self.listen() {
            Ok(socket) => Ok(PathState::Listening(self.listener(socket, reserve_fd))),
            Err(errno @ (Errno::OPNOTSUPP | Errno::NXIO | Errno::PERM)) => {
                Err(errno).context("make a socket on this file system (try one in $TMPDIR)")?
            }
            Err(errno) => Err(errno).context("listen on the socket")?,
        }
    }

    /// Wraps `socket`, which is bound to this path, so that the path is cleaned up when it is
    /// dropped.
    pub(super) fn listener(&self, socket: OwnedFd, reserve_fd: ReserveFd) -> Listener {
        Listener { socket, _reserve_fd: reserve_fd, _cleaner: Cleaner(self.clone()) }
    }

    pub(super) fn connect(&self) -> rustix::io::Result<UnixStream> {
        let socket = new_socket()?;
        self.with_address(|address| rustix::net::connect(&socket, address))?;
        Ok(socket.into())
    }

    /// As `connect`, but waits for a process that has made the file and does not listen yet.
    pub(super) fn connect_once_settled(&self) -> rustix::io::Result<UnixStream> {
        self.connect().or_else(|errno| {
            if errno != Errno::CONNREFUSED {
                return Err(errno);
            }
            let _lock = PathLock::take_soon(&self.0);
            self.connect()
        })
    }

    fn listen(&self) -> rustix::io::Result<OwnedFd> {
        let socket = new_socket()?;
        // `bind` gives the file the socket's mode, so other users never have access, even briefly.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        self.with_address(|address| rustix::net::bind(&socket, address))?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Calls `call` with the socket's address. An address holds only 107 bytes and CI folders are
    /// deep, so a longer path is reached through /proc/self/fd.
    fn with_address(
        &self,
        call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        if let Ok(address) = SocketAddrUnix::new(&self.0) {
            return call(&address);
        }
        let (folder, name) = self.0.parent().zip(self.0.file_name()).ok_or(Errno::NAMETOOLONG)?;
        let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
        call(&SocketAddrUnix::new(short)?)
    }

    /// Removes a socket file that nobody listens on. Call it only under the path's lock, after a
    /// connect was refused.
    fn remove_stale(&self) -> Result<(), Error> {
        match self.0.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Ok(file) if !file.file_type().is_socket() => Err(Error::NotASocket),
            _ => Ok(std::fs::remove_file(&self.0).context("remove the stale socket")?),
        }
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

/// This end's copy of the listening socket. Dropping the last copy removes the path.
pub(super) struct Listener {
    // Declared first so that it is closed first. Otherwise the cleaner would find it listening.
    socket: OwnedFd,
    _reserve_fd: ReserveFd,
    _cleaner: Cleaner,
}

impl Listener {
    /// Makes the socket refuse connections. The last end calls this as it leaves, because a child
    /// between fork and exec holds a copy of the socket, which would make the path look alive.
    pub(super) fn refuse_callers(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A descriptor held in reserve. The cleaner needs two even if the process has run out, and gets
/// them from closing the listening socket and this one.
pub(super) struct ReserveFd(#[expect(dead_code)] EventFlag);

impl ReserveFd {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self(EventFlag::new()?))
    }
}

/// Removes the socket's file when dropped, unless another end still listens on it.
struct Cleaner(SocketPath);

impl Drop for Cleaner {
    fn drop(&mut self) {
        // Failure is harmless: the next end to join replaces a stale socket.
        if let Ok(_lock) = PathLock::take_soon(&self.0.0)
            && matches!(self.0.connect(), Err(Errno::CONNREFUSED))
        {
            let _ = self.0.remove_stale();
        }
    }
}

/// An `flock` on PATH.lock, a file that exists only while somebody needs it.
struct PathLock {
    path: PathBuf,
    file: File,
}

impl PathLock {
    fn take_soon(socket: &Path) -> Result<Self, Error> {
        Self::take(socket, JoinDeadline::new(Some(Instant::now() + Duration::from_secs(1)), &[]))
    }

    fn take(socket: &Path, deadline: JoinDeadline) -> Result<Self, Error> {
        let path = socket.with_added_extension("lock");
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let mut options = OpenOptions::new();
        options.write(true).create(true).mode(0o600).custom_flags(flags);
        loop {
            let file = options.open(&path).context("create a lock file beside the socket")?;
            match file.try_lock() {
                // The last holder may have removed the file since we opened it.
                Ok(()) if is_at(&file, &path) => return Ok(Self { path, file }),
                Ok(()) | Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => Err(error).context("lock the socket")?,
            }
            deadline.wait(None, "the lock file beside the socket")?;
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    let there = path.symlink_metadata().map(identity);
    file.metadata().map(identity).is_ok_and(|ours| there.is_ok_and(|there| there == ours))
}

impl Drop for PathLock {
    fn drop(&mut self) {
        // Our lock files are empty. A file with content belongs to something else, so keep it.
        if self.file.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
        // Closing is not enough while a child between fork and exec holds a copy.
        let _ = self.file.unlock();
    }
}

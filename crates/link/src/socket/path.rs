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

use super::JoinDeadline;
use crate::Error;

const BACKLOG: i32 = 128;

/// Who was at the path.
pub(super) enum Found {
    /// So this end listens there now.
    Nobody(Listener),
    Somebody(UnixStream),
    /// A listener whose queue of callers is full.
    Crowd,
}

/// Absolute, so that a change of the working folder does not move it.
#[derive(Clone)]
pub(super) struct SocketPath(PathBuf);

impl SocketPath {
    pub(super) fn new(path: &Path) -> Result<Self, Error> {
        Ok(Self(std::path::absolute(path).context("resolve the path")?))
    }

    pub(super) fn connect_or_listen(&self, deadline: JoinDeadline) -> Result<Found, Error> {
        if self.0.metadata().is_ok_and(|file| !file.file_type().is_socket()) {
            return Err(Error::NotASocket);
        }
        let spare = Spare::new()?;
        let _lock = PathLock::take(&self.0, deadline)?;
        match self.connect() {
            Ok(stream) => return Ok(Found::Somebody(stream)),
            Err(Errno::AGAIN) => return Ok(Found::Crowd),
            Err(Errno::PROTOTYPE) => return Err(Error::NotAMailbox),
            Err(Errno::NOENT | Errno::CONNREFUSED) => self.remove_stale()?,
            Err(errno) => Err(errno).context("connect to the socket")?,
        }
        match self.listen() {
            Ok(socket) => Ok(Found::Nobody(self.listener(socket, spare))),
            Err(errno @ (Errno::OPNOTSUPP | Errno::NXIO | Errno::PERM)) => {
                Err(errno).context("make a socket on this file system (try one in $TMPDIR)")?
            }
            Err(errno) => Err(errno).context("listen on the socket")?,
        }
    }

    /// Makes this end answer for the path that `socket` is bound to.
    pub(super) fn listener(&self, socket: OwnedFd, spare: Spare) -> Listener {
        Listener { socket, _spare: spare, _cleaner: Cleaner(self.clone()) }
    }

    pub(super) fn connect(&self) -> rustix::io::Result<UnixStream> {
        let socket = new_socket()?;
        self.with_address(|address| rustix::net::connect(&socket, address))?;
        Ok(socket.into())
    }

    fn listen(&self) -> rustix::io::Result<OwnedFd> {
        let socket = new_socket()?;
        // The file takes the socket's mode, so it is never open to others.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        self.with_address(|address| rustix::net::bind(&socket, address))?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// An address holds 107 bytes, and CI folders are deep: a longer path goes through /proc.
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

    /// Call only under the lock, after a connect was refused.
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

/// This end's copy of the listening socket. The last copy to go takes the path with it.
pub(super) struct Listener {
    // Closed first, or the cleaner would find it listening.
    socket: OwnedFd,
    _spare: Spare,
    _cleaner: Cleaner,
}

impl Listener {
    /// For the last end to call as it leaves. A child between fork and exec holds a copy too, which
    /// would make the path look alive.
    pub(super) fn refuse_callers(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The cleaner needs two descriptors, also in a process that has run out: the listener's, and this.
pub(super) struct Spare(#[expect(dead_code)] EventFlag);

impl Spare {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self(EventFlag::new()?))
    }
}

struct Cleaner(SocketPath);

impl Drop for Cleaner {
    fn drop(&mut self) {
        let deadline = JoinDeadline::new(Some(Instant::now() + Duration::from_secs(1)), &[]);
        // A path that stays behind is stale, and the next end replaces it.
        if let Ok(_lock) = PathLock::take(&self.0.0, deadline)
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
        // A file with something in it is somebody else's.
        if self.file.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
        // Closing is not enough while a child between fork and exec holds a copy.
        let _ = self.file.unlock();
    }
}

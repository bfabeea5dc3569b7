//! Two ends in different processes meet at a UNIX socket. docs/link.md has the protocol.

mod newcomer;
mod path;
mod private;
mod server;
mod wire;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use tandem_os::{Context, EventFlag, await_readable};

use crate::{End, Error, Membership, Request, check_shm_size};
use path::{Found, SocketPath, Spare};
pub use private::{PrivateListener, connect_private};

pub(crate) use wire::MAGIC;

/// How long either end bears the other's silence during a join.
const SILENCE: Duration = Duration::from_secs(10);

/// Two ends that start together meet at the lock, which is held for about this long.
const MOMENT: Duration = Duration::from_micros(200);

/// When to give up a join.
#[derive(Clone, Copy, Debug)]
pub struct JoinDeadline<'a> {
    deadline: Instant,
    stop: Option<&'a EventFlag>,
}

impl<'a> JoinDeadline<'a> {
    /// Bears silence for the usual time, but not past `deadline` or the raising of `stop`.
    pub fn new(deadline: Option<Instant>, stop: Option<&'a EventFlag>) -> Self {
        let usual = Instant::now() + SILENCE;
        Self { deadline: deadline.map_or(usual, |at| at.min(usual)), stop }
    }

    pub(crate) fn at_most(self, time: Duration) -> Self {
        Self { deadline: self.deadline.min(Instant::now() + time), ..self }
    }

    /// Waits for `fd` to be readable or, with none, for a moment.
    pub(crate) fn wait(&self, fd: Option<BorrowedFd>, awaited: &'static str) -> Result<(), Error> {
        let moment = Instant::now() + MOMENT;
        let until = if fd.is_some() { self.deadline } else { moment };
        await_readable(self.stop.map(AsFd::as_fd).into_iter().chain(fd), Some(until))
            .context("wait")?;
        if self.stop.is_some_and(EventFlag::is_raised) {
            Err(Error::Stopped)
        } else if Instant::now() >= self.deadline {
            Err(Error::Silent(awaited))
        } else {
            Ok(())
        }
    }
}

/// Connects without waiting. The inner error is the one that `connect` gave.
pub(crate) fn connect(path: &Path) -> Result<rustix::io::Result<UnixStream>, Error> {
    Ok(SocketPath::new(path)?.connect())
}

/// Takes a free end of the link at `path`, making the link if nobody is on it. A thread serves
/// the socket until the membership is dropped.
pub fn join(path: &Path, request: Request, deadline: JoinDeadline) -> Result<Membership, Error> {
    request.shm_size.map(check_shm_size).transpose()?;
    let path = SocketPath::new(path)?;
    loop {
        match path.connect_or_listen(deadline)? {
            Found::Nobody(listener) => return server::start(End::first(request)?, listener, None),
            Found::Somebody(stream) => {
                if let Some((seat, listener)) = newcomer::ask(&stream, request, deadline)? {
                    let listener = path.listener(listener, Spare::new()?);
                    return server::start(End::second(seat)?, listener, Some(stream));
                }
            }
            Found::Crowd => {}
        }
        deadline.wait(None, "the program that listens there to take this end in")?;
    }
}

//! Two ends in different processes meet at a UNIX socket. docs/link.md has the protocol.

mod newcomer;
mod path;
mod private;
mod server;
mod wire;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_os::{Context, EventFlag, await_readable};

use crate::{End, Error, Membership, Request, check_shm_size};
use path::{PathState, ReserveFd, SocketPath};
pub use private::{PrivateListener, connect_private};

pub(crate) use wire::MAGIC;

/// How long either end waits for the other to speak during a join.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The pause between two attempts. The path's lock is held for about this long.
const RETRY_INTERVAL: Duration = Duration::from_micros(200);

/// When to give up a join.
#[derive(Clone, Copy, Debug)]
pub struct JoinDeadline<'a> {
    deadline: Instant,
    stops: &'a [Arc<EventFlag>],
}

impl<'a> JoinDeadline<'a> {
    /// Waits for the usual ten seconds, but not past `deadline` or after one of `stops` is raised.
    pub fn new(deadline: Option<Instant>, stops: &'a [Arc<EventFlag>]) -> Self {
        let usual = Instant::now() + JOIN_TIMEOUT;
        Self { deadline: deadline.map_or(usual, |at| at.min(usual)), stops }
    }

    pub(crate) fn at_most(self, time: Duration) -> Self {
        Self { deadline: self.deadline.min(Instant::now() + time), ..self }
    }

    /// Waits for `fd` to be readable, or for one retry interval if there is none. `awaited` names
    /// what we wait for in the timeout error.
    pub(crate) fn wait(&self, fd: Option<BorrowedFd>, awaited: &'static str) -> Result<(), Error> {
        let retry_at = Instant::now() + RETRY_INTERVAL;
        let until = if fd.is_some() { self.deadline } else { retry_at };
        await_readable(self.stops.iter().map(AsFd::as_fd).chain(fd), Some(until))
            .context("wait")?;
        if self.stops.iter().any(|stop| stop.is_raised()) {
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
    join_as(path, request, None, deadline)
}

/// Joins on the side of `former` again after a restart. `former` must have left the link.
pub fn rejoin(path: &Path, former: &End, deadline: JoinDeadline) -> Result<Membership, Error> {
    join_as(path, former.rejoin_request(), Some(former), deadline)
}

fn join_as(
    path: &Path,
    request: Request,
    former: Option<&End>,
    deadline: JoinDeadline,
) -> Result<Membership, Error> {
    if let Some(size) = request.shm_size {
        check_shm_size(size)?;
    }
    let path = SocketPath::new(path)?;
    loop {
        match path.connect_or_listen(deadline)? {
            PathState::Listening(listener) => {
                return server::start(End::first(request, former)?, listener, None);
            }
            PathState::Connected(stream) => {
                let answer = newcomer::ask(&stream, request, former.is_some(), deadline)?;
                if let Some((resources, listener)) = answer {
                    let listener = path.listener(listener, ReserveFd::new()?);
                    return server::start(End::second(resources)?, listener, Some(stream));
                }
            }
            PathState::BacklogFull => {}
        }
        deadline.wait(None, "the program that listens there to take this end in")?;
    }
}

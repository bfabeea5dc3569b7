//! Two ends in different processes meet at a UNIX socket. docs/link.md has the protocol.

mod newcomer;
mod path;
mod private;
mod server;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::deadline::JoinDeadline;
use crate::end::{End, Membership, Request};
use crate::error::Error;
use crate::memory::check_shm_size;
use path::{PathState, ReserveFd, SocketPath};
pub use private::{PrivateListener, connect_private};

pub(crate) use wire::MAGIC;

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

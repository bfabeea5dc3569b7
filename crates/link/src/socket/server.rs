//! The thread that watches for the peer's death and, in the end that joined first, accepts new
//! connections.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use tandem_os::{Context, EventFlag, Worker, await_readable, poll_until};

use super::path::Listener;
use super::wire;
use crate::deadline::JOIN_TIMEOUT;
use crate::end::{End, Membership, Request};
use crate::error::{Error, Refusal};

/// How long a third end waits before it is refused, in case the current peer has just died.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// How long a newcomer may take to confirm an offer. One that was merely slow then asks again.
const OFFER_TIMEOUT: Duration = Duration::from_secs(3);
/// The most connections that are served at once. Further ones wait in the accept backlog.
const MAX_CALLERS: usize = 64;

/// Serves `end` on a thread. `older` is the connection to an end that joined earlier, if there is
/// one. That end accepts new connections for as long as it lives.
pub(super) fn start(
    end: Arc<End>,
    listener: Listener,
    older: Option<UnixStream>,
) -> Result<Membership, Error> {
    let server = Server {
        end: end.clone(),
        listener,
        accept_paused_until: None,
        other: older.map(|stream| (PeerState::Older, stream)),
        callers: Vec::new(),
    };
    // A hostile peer shares the listening socket's flags and can make `accept` block. `Worker` does
    // not wait for ever on a stuck thread.
    let worker =
        Worker::spawn("tandem-link", tandem_os::Role::Socket, move |stop| server.run(stop))?;
    Ok(Membership::new(end, move || drop(worker)))
}

/// How the process on the other side relates to this end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PeerState {
    /// It joined before this end.
    Older,
    /// It was offered the free side, and must confirm before this deadline.
    Offered(Instant),
    /// It joined after this end.
    Younger,
}

struct Server {
    end: Arc<End>,
    listener: Listener,
    /// No accepts until this time. After a failed `accept`, trying again at once would spin.
    accept_paused_until: Option<Instant>,
    other: Option<(PeerState, UnixStream)>,
    callers: Vec<Caller>,
}

impl Server {
    fn run(mut self, stop: &EventFlag) {
        while !stop.is_raised() {
            self.check_other();
            self.accept();
            for caller in std::mem::take(&mut self.callers) {
                let waiting = self.serve(caller);
                self.callers.extend(waiting);
            }
            if let Err(error) = self.wait(stop) {
                return self.end.fail(error);
            }
        }
    }

    fn wait(&self, stop: &EventFlag) -> Result<(), Error> {
        let mut fds = vec![stop.as_fd()];
        fds.extend(self.other.as_ref().map(|(_, stream)| stream.as_fd()));
        if self.accepts() {
            fds.push(self.listener.as_fd());
        }
        fds.extend(self.callers.iter().filter(|c| c.request.is_none()).map(|c| c.stream.as_fd()));
        let deadlines = self.callers.iter().map(|c| c.deadline);
        let deadline = deadlines.chain(self.accept_paused_until).chain(self.offer_deadline()).min();
        Ok(await_readable(fds, deadline).context("wait on the socket")?)
    }

    fn offer_deadline(&self) -> Option<Instant> {
        if let Some((PeerState::Offered(until), _)) = self.other { Some(until) } else { None }
    }

    fn check_other(&mut self) {
        let offered_until = self.offer_deadline();
        let Some((state, stream)) = &mut self.other else { return };
        // This version sends nothing after the join. Extra bytes are ignored, so that a later
        // version can.
        match read(stream, &mut [0; 64]) {
            None if offered_until.is_some() => self.other = None,
            None => {
                self.other = None;
                self.end.peer_left();
            }
            Some(1..) if offered_until.is_some() => {
                *state = PeerState::Younger;
                self.end.peer_arrived();
            }
            Some(_) if offered_until.is_some_and(|until| until <= Instant::now()) => {
                let _ = stream.shutdown(Shutdown::Both);
                self.other = None;
            }
            Some(_) => {}
        }
    }

    fn accepts(&self) -> bool {
        !matches!(self.other, Some((PeerState::Older, _)))
            && self.callers.len() < MAX_CALLERS
            && self.accept_paused_until.is_none()
    }

    fn accept(&mut self) {
        self.accept_paused_until.take_if(|until| *until <= Instant::now());
        if !self.accepts() {
            return;
        }
        let mut ready = [PollFd::new(&self.listener, PollFlags::IN)];
        if poll_until(&mut ready, Some(Instant::now())).is_err() || ready[0].revents().is_empty() {
            return;
        }
        let _ = rustix::io::ioctl_fionbio(&self.listener, true);
        match rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        {
            Ok(socket) => self.callers.extend(Caller::greet(socket.into())),
            Err(Errno::INTR) => {}
            Err(_) => self.accept_paused_until = Some(Instant::now() + Duration::from_millis(100)),
        }
    }

    /// Takes a caller as far as it can go now, and returns it if it has to wait.
    fn serve(&mut self, mut caller: Caller) -> Option<Caller> {
        caller.read_request()?;
        // An offer may still lapse, so nobody is refused while the side is only on offer.
        if let Some(until) = self.offer_deadline() {
            caller.deadline = caller.deadline.max(until + REFUSAL_DELAY);
        }
        let in_time = Instant::now() < caller.deadline;
        let verdict = match caller.request {
            Some((request, is_restart)) if self.other.is_none() => {
                self.end.offer(request, is_restart)
            }
            Some(_) if !in_time => Err(Refusal::Full),
            _ => return in_time.then_some(caller),
        };
        // If the answer cannot be sent, the caller has gone and is dropped.
        match verdict {
            Ok(resources) => {
                wire::send_welcome(&caller.stream, &resources, self.listener.as_fd()).ok()?;
                self.other =
                    Some((PeerState::Offered(Instant::now() + OFFER_TIMEOUT), caller.stream));
            }
            Err(refusal) => wire::send_refusal(&caller.stream, refusal).ok()?,
        }
        None
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        match &self.other {
            // Shut down explicitly: the peer would not see a close while a forked child holds a
            // copy.
            Some((_, peer)) if read(peer, &mut [0; 64]).is_some() => {
                _ = peer.shutdown(Shutdown::Both)
            }
            _ => self.listener.refuse_callers(),
        }
    }
}

/// An accepted connection that has been neither admitted nor refused yet.
struct Caller {
    stream: UnixStream,
    received: [wire::Message; 2],
    filled: usize,
    /// The request once it is complete, and whether the caller has restarted.
    request: Option<(Request, bool)>,
    deadline: Instant,
}

impl Caller {
    fn greet(stream: UnixStream) -> Option<Self> {
        wire::check_user(&stream).ok()?;
        crate::fds::send(&stream, &wire::greeting(), &[]).ok()?;
        let deadline = Instant::now() + JOIN_TIMEOUT;
        Some(Self { stream, received: Default::default(), filled: 0, request: None, deadline })
    }

    /// Reads more of the request. Returns `None` if the caller hung up or is not a mailbox of our
    /// version.
    fn read_request(&mut self) -> Option<()> {
        if self.request.is_none() {
            self.filled +=
                read(&self.stream, &mut self.received.as_flattened_mut()[self.filled..])?;
            wire::check_greeting(&self.received.as_flattened()[..self.filled]).ok()?;
            if self.filled == size_of_val(&self.received) {
                self.request = Some(wire::decode_request(&self.received[1]));
                self.deadline = Instant::now() + REFUSAL_DELAY;
            }
        }
        Some(())
    }
}

/// Reads what has come, which may be nothing. `None` once the other end is gone.
fn read(mut stream: &UnixStream, bytes: &mut [u8]) -> Option<usize> {
    match stream.read(bytes) {
        Ok(count @ 1..) => Some(count),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(0),
        Ok(0) | Err(_) => None,
    }
}

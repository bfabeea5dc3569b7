//! How long a join may wait.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_os::{Context, EventFlag, await_readable};

use crate::error::Error;

/// How long either end waits for the other to speak during a join.
pub(crate) const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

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

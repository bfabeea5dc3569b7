//! The deadlines and the requests to stop that end a guest from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tandem_link::JoinDeadline;
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind};

use super::group::Group;
use crate::stop::{deadline_after, has_passed};

/// The end of a guest's own timeout. Clones are the same deadline.
#[derive(Clone)]
pub(crate) struct OwnDeadline {
    at: Option<Instant>,
    is_lifted: Arc<AtomicBool>,
}

impl OwnDeadline {
    pub(super) fn after(timeout: Option<Duration>) -> Self {
        Self { at: timeout.and_then(deadline_after), is_lifted: Arc::default() }
    }

    /// While it is lifted, the guest runs past it.
    pub(crate) fn set_lifted(&self, is_lifted: bool) {
        self.is_lifted.store(is_lifted, Ordering::SeqCst);
    }

    fn get(&self) -> Option<Instant> {
        self.at.filter(|_| !self.is_lifted.load(Ordering::SeqCst))
    }
}

/// What ends a guest from outside, also while it joins a link.
pub(super) struct Limits {
    pub(super) system_deadline: Option<Instant>,
    pub(super) own_deadline: OwnDeadline,
    pub(super) stops: Vec<Arc<EventFlag>>,
    pub(super) group: Arc<Group>,
}

impl Limits {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.system_deadline
            .into_iter()
            .chain(self.own_deadline.get())
            .min()
            .map(|at| self.group.shift(at))
    }

    pub(super) fn is_past_system_deadline(&self) -> bool {
        self.system_deadline.is_some_and(|at| self.group.shift(at) <= Instant::now())
    }

    pub(super) fn is_past_deadline(&self) -> bool {
        has_passed(self.deadline())
    }

    /// Runs a join of the link called `name` within these limits.
    pub(super) fn join<T>(
        &self,
        name: &dyn std::fmt::Display,
        join: impl FnOnce(JoinDeadline) -> Result<T, tandem_link::Error>,
    ) -> Result<T, Error> {
        join(JoinDeadline::new(self.deadline(), &self.stops)).map_err(|error| match error {
            tandem_link::Error::Stopped => {
                Error::new(ErrorKind::Stopped, "stopped before the guest started")
            }
            tandem_link::Error::Silent(_) if self.is_past_deadline() => {
                Error::new(ErrorKind::TimedOut, format!("the timeout passed while joining {name}"))
            }
            error => Error::from(error).about(name),
        })
    }
}

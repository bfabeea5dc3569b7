//! What cuts a wait short: a request to stop, or a deadline.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tandem_os::EventFlag;
use tandem_spec::{Error, Outcome};

/// Stops guests and systems from any thread, even while they are still starting.
///
/// Give it to each with [`Builder::stop_token`](crate::Builder::stop_token) or
/// [`SystemBuilder::stop_token`](crate::SystemBuilder::stop_token). Clones are the same token.
#[derive(Clone, Debug)]
pub struct StopToken {
    flag: Arc<EventFlag>,
    reason: Arc<OnceLock<Outcome>>,
}

impl StopToken {
    /// A token that has not been used. Fails if the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        Ok(Self { flag: Arc::new(EventFlag::new()?), reason: Arc::default() })
    }

    /// Stops everything that has this token, now or later. Does not wait.
    pub fn stop(&self) {
        self.stop_with(Outcome::Stopped);
    }

    /// As [`stop`](Self::stop), and a system then has `reason` as its outcome. The first reason stands.
    #[doc(hidden)]
    pub fn stop_with(&self, reason: Outcome) {
        self.reason.get_or_init(|| reason);
        self.flag.raise();
    }

    /// `None` if the token has not been used.
    #[doc(hidden)]
    pub fn reason(&self) -> Option<Outcome> {
        self.reason.get().cloned()
    }

    pub(crate) fn flag(&self) -> &Arc<EventFlag> {
        &self.flag
    }
}

/// `None` for a timeout too long to matter.
pub(crate) fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// `None` never passes.
pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|at| at <= Instant::now())
}

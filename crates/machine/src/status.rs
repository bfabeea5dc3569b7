//! What the threads of one boot share: whether it is over, and its counters.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tandem_os::{EventFlag, OsError};
use tandem_spec::{Error, Outcome};

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn count(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) mmio_exits: Counter,
    pub(crate) port_exits: Counter,
    pub(crate) event_loop_wakeups: Counter,
}

pub(crate) struct BootStatus {
    outcome: Mutex<Option<Outcome>>,
    /// The same as `outcome.is_some()`, but without a lock, since a vCPU asks at every exit.
    is_over: AtomicBool,
    /// Raised when the boot is over, for threads that wait in `poll`.
    pub(crate) over: Arc<EventFlag>,
    pub(crate) counters: Counters,
}

impl BootStatus {
    pub(crate) fn new() -> Result<Self, OsError> {
        Ok(Self {
            outcome: Mutex::new(None),
            is_over: AtomicBool::new(false),
            over: Arc::new(EventFlag::new()?),
            counters: Counters::default(),
        })
    }

    /// Tells the boot's threads to stop. The first call decides the outcome.
    pub(crate) fn end(&self, outcome: Outcome) {
        self.outcome.lock().get_or_insert(outcome);
        self.is_over.store(true, Ordering::Release);
        self.over.raise();
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    pub(crate) fn outcome(&self) -> Option<Outcome> {
        self.outcome.lock().clone()
    }

    /// Runs the body of one of the boot's threads. An error or a panic in it ends the boot, which
    /// would otherwise hang without that thread.
    pub(crate) fn guard(&self, work: impl FnOnce() -> Result<(), OsError>) {
        match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.end(Outcome::Failed(error.into())),
            Err(_) => self.end(Outcome::Failed(Error::panicked())),
        }
    }
}

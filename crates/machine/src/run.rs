//! What the threads of one machine share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tandem_devices::host::Shutdown;
use tandem_os::{EventFlag, OsError};

use crate::Error;

/// How a run ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// The guest switched itself off.
    PowerOff,
    /// The guest asked for a reset.
    Reset,
    /// The guest's kernel panicked.
    Panic,
    /// A vCPU met a triple fault.
    TripleFault,
    /// The guest wrote this value to the debug exit port.
    DebugExit(u32),
    /// The timeout passed.
    TimedOut,
    /// The owner stopped it.
    Stopped,
    /// Tandem or the host failed.
    Failed(Arc<Error>),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(Arc::new(error))
    }
}

impl From<OsError> for Ending {
    fn from(error: OsError) -> Self {
        Error::from(error).into()
    }
}

impl From<Shutdown> for Ending {
    fn from(why: Shutdown) -> Self {
        match why {
            Shutdown::PowerOff => Self::PowerOff,
            Shutdown::Reset => Self::Reset,
            Shutdown::Panic => Self::Panic,
            Shutdown::DebugExit(value) => Self::DebugExit(value),
            Shutdown::Failed(error) => Error::Failed(error).into(),
        }
    }
}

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

pub(crate) struct Run {
    ending: Mutex<Option<Ending>>,
    /// The same as `ending.is_some()`, for the hot path.
    is_over: AtomicBool,
    /// And for `poll`.
    pub(crate) over: Arc<EventFlag>,
    pub(crate) counters: Counters,
}

impl Run {
    pub(crate) fn new() -> Result<Self, OsError> {
        Ok(Self {
            ending: Mutex::new(None),
            is_over: AtomicBool::new(false),
            over: Arc::new(EventFlag::new()?),
            counters: Counters::default(),
        })
    }

    /// The first call decides.
    pub(crate) fn end(&self, ending: impl Into<Ending>) {
        self.ending.lock().get_or_insert_with(|| ending.into());
        self.is_over.store(true, Ordering::Release);
        self.over.raise();
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        self.ending.lock().clone()
    }

    /// Turns a bug in `work` into a failed run, where it would otherwise be a hang.
    pub(crate) fn guard(&self, work: impl FnOnce()) {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
            self.end(Error::Failed("a thread of the VMM panicked; this is a bug in Tandem".into()));
        }
    }
}

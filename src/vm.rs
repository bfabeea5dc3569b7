use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_machine::{Config, Machine};

use crate::agent::Agent;
use crate::{Builder, Outcome, Stats, deadline_after};

/// What a guest is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has not started, because of [`Builder::wait_for_peers`].
    WaitingForPeers,
    /// It runs, or sleeps until its next interrupt.
    Running,
    /// [`Vm::pause`] holds it.
    Paused,
    /// It has ended.
    Ended(Outcome),
}

/// A guest that has been started. Threads may share it. Dropping it stops the guest and frees
/// everything.
pub struct Vm {
    pub(crate) machine: Machine,
    pub(crate) agent: Option<Mutex<Agent>>,
}

impl Vm {
    /// Begins to describe a guest. `kernel` is a bzImage, an ELF file or a Multiboot 1 image.
    pub fn builder(kernel: impl Into<PathBuf>) -> Builder {
        Builder(Config::new(kernel.into()))
    }

    pub(crate) fn new(machine: Machine) -> Self {
        Self { agent: machine.agent().cloned().map(Agent::new).map(Mutex::new), machine }
    }

    /// What the guest is doing now.
    pub fn state(&self) -> State {
        match self.wait_timeout(Duration::ZERO) {
            Some(outcome) => State::Ended(outcome),
            None if self.machine.is_paused() => State::Paused,
            None if self.machine.awaits_peers() => State::WaitingForPeers,
            None => State::Running,
        }
    }

    /// When this returns, no guest code runs. Interrupts wait; the guest's clocks and the
    /// [timeout](Builder::timeout) go on.
    pub fn pause(&self) {
        self.machine.set_paused(true);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.machine.set_paused(false);
    }

    /// The counters so far, or the last ones if the guest has ended.
    pub fn stats(&self) -> Stats {
        self.machine.stats()
    }

    /// Waits until the guest has ended and left its links.
    pub fn wait(&self) -> Outcome {
        self.machine.wait(None).map_or(Outcome::Stopped, Outcome::from_machine)
    }

    /// As [`wait`](Self::wait), but returns `None` if the guest still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Outcome> {
        self.machine.wait(deadline_after(timeout)).map(Outcome::from_machine)
    }

    /// Stops the guest at once and waits for that. A guest that had ended keeps its outcome.
    pub fn stop(&self) -> Outcome {
        self.machine.stop();
        self.wait()
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vm").field("state", &self.state()).finish_non_exhaustive()
    }
}

//! The state that a guest's handle and its threads share.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tandem_devices::stream::Stream;
use tandem_machine::{Boot, Stats};
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind, Outcome, Tuning};

use super::agent::Agent;
use super::findings::KernelWatch;
use super::group::Processor;
use super::instruments::Instruments;
use super::remote::Remote;

/// How long the end of a boot waits for a command's thread to let go of the agent. That thread reads
/// the rest itself, unless it is stuck on its output.
pub(super) const AGENT_HANDOVER: Duration = Duration::from_millis(200);

/// What a [`Guest`](super::Guest) and its thread share. Lock `current` before `progress`.
pub(super) struct Shared {
    pub(super) console: Arc<Stream>,
    pub(super) remotes: Vec<Arc<Remote>>,
    pub(super) tuning: Tuning,
    /// The shell commands that set the guest's variables. Each command is prefixed with them.
    pub(super) exports: Vec<u8>,
    pub(super) has_rootfs: bool,
    pub(super) watch: Arc<KernelWatch>,
    pub(super) instruments: Arc<Instruments>,
    pub(super) post_mortem: OnceLock<String>,
    /// `None` unless the guest boots quietly.
    pub(super) boot_log: Option<OnceLock<Vec<String>>>,
    /// Held for the whole of a restart, so nobody finds the guest between two boots.
    pub(super) current: Mutex<CurrentBoot>,
    /// Never held for long.
    pub(super) progress: Mutex<Progress>,
    pub(super) changed: Condvar,
    /// Raised to make the guest's thread end the guest.
    pub(super) stop: Arc<EventFlag>,
    /// Raised to make that thread boot it again.
    pub(super) restart: Arc<EventFlag>,
}

pub(super) struct CurrentBoot {
    /// `None` once the guest has ended.
    pub(super) boot: Option<Boot>,
    /// The counters of the boots that are over.
    pub(super) earlier: Stats,
}

pub(super) struct Progress {
    pub(super) phase: Phase,
    pub(super) is_paused: bool,
    /// The current boot's, if the guest has an agent.
    pub(super) agent: Option<Arc<Mutex<Agent>>>,
    /// Counts of [`Guest::restart`](super::Guest::restart) calls. One restart can serve several.
    pub(super) restarts_asked: u64,
    pub(super) restarts_done: u64,
    /// How often the guest has been put back to a checkpoint.
    pub(super) restores: u64,
    /// The threads that run a command or wait for the agent.
    pub(super) agent_users: usize,
}

pub(super) enum Phase {
    WaitingForPeers,
    Running,
    /// No guest code runs any more, but the VM and the links are still to be freed.
    Ending(Outcome),
    Ended(Outcome),
}

impl Shared {
    /// Waits until `look` finds something. `None` if `deadline` comes first.
    pub(super) fn wait_for<T>(
        &self,
        deadline: Option<Instant>,
        look: impl Fn(&Progress) -> Option<T>,
    ) -> Option<T> {
        let mut progress = self.progress.lock();
        loop {
            match (look(&progress), deadline) {
                (Some(found), _) => return Some(found),
                (None, None) => self.changed.wait(&mut progress),
                (None, Some(at)) if at <= Instant::now() => return None,
                (None, Some(at)) => _ = self.changed.wait_until(&mut progress, at),
            }
        }
    }

    pub(super) fn announce(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
        self.changed.notify_all();
    }
}

impl Processor for Shared {
    fn visit_boot(&self, work: &mut dyn FnMut(&Boot)) {
        self.current.lock().boot.iter().for_each(work);
    }
}

impl CurrentBoot {
    pub(super) fn get(&self) -> Result<&Boot, Error> {
        self.boot.as_ref().ok_or_else(|| Error::new(ErrorKind::Ended, "the guest has ended"))
    }
}

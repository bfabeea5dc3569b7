//! A guest across its boots: its links, its console, its agent, its findings and its counters.

// A module imports only from those that are listed after it.
mod start;

mod prepare;

#[cfg(feature = "system")]
mod checkpoint;
#[cfg(feature = "gdb")]
mod debugger;
#[cfg(feature = "diagnostics")]
mod faults;

mod command;
mod console;
mod kernel_check;
mod life;
mod monitor;
#[cfg(feature = "diagnostics")]
mod post_mortem;
mod tuning;

mod ends;
mod shared;

mod remote;

mod instruments;

#[cfg_attr(not(feature = "diagnostics"), path = "no_diagnostics.rs")]
mod diagnostics;

mod builder;
mod environment;
mod findings;
mod limits;

mod agent;
mod group;
mod links;
mod rendezvous;
mod trace;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub(crate) use builder::Attachments;
pub use builder::Builder;
pub use console::Console;
pub(crate) use life::PreparedGuest;
use shared::{Phase, Shared};
pub use start::ONLY_GUEST;
#[cfg(all(feature = "system", feature = "linux"))]
pub(crate) use start::build_missing_files;
pub(crate) use start::start_unjudged;
use tandem_machine::Stats;
use tandem_spec::{Error, ErrorKind, GuestSpec, Outcome};
pub use trace::Trace;
#[cfg(feature = "system")]
pub(crate) use {
    builder::Notice,
    checkpoint::{Frozen, GuestCheckpoint, LinkEnd},
    command::AGENT_NEEDS,
    diagnostics::MOST_LISTED,
    environment::pass_input,
    group::{Group, TimeMark},
    limits::OwnDeadline,
    links::{Links, check_link_count, link_id},
    remote::qualified_name,
    start::{blame_guest, check_guests, equip_guests},
};

use crate::stop::deadline_after;

/// What a guest is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has not started, because of [`Builder::wait_for_peers`].
    WaitingForPeers,
    /// It runs, sleeps until its next interrupt, or is restarting.
    Running,
    /// [`Guest::pause`] or a debugger holds it.
    Paused,
    /// It has ended.
    Ended(Outcome),
}

/// A guest that has been started. It lasts across restarts, and threads may share it. Dropping it
/// stops the guest and frees everything.
pub struct Guest {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Guest {
    /// Begins to describe a guest. `kernel` is a bzImage, an ELF file or a Multiboot 1 image.
    pub fn builder(kernel: impl Into<PathBuf>) -> Builder {
        let spec = GuestSpec { kernel: Some(kernel.into()), ..GuestSpec::default() };
        Builder { spec, attachments: Attachments::default() }
    }

    /// Begins to describe a guest with Tandem's own Linux. If that is not in the cache, the start
    /// builds it, in silence and for minutes; see [`Linux`](crate::Linux).
    #[cfg(feature = "linux")]
    pub fn linux() -> Builder {
        Builder { spec: GuestSpec::default(), attachments: Attachments::default() }
    }

    /// What the guest is doing now.
    pub fn state(&self) -> State {
        let progress = self.shared.progress.lock();
        match &progress.phase {
            Phase::Ended(outcome) => State::Ended(outcome.clone()),
            _ if progress.is_paused || self.shared.instruments.is_held.load(Ordering::SeqCst) => {
                State::Paused
            }
            Phase::WaitingForPeers => State::WaitingForPeers,
            Phase::Running | Phase::Ending(_) => State::Running,
        }
    }

    /// When this returns, no guest code runs. Interrupts wait; the guest's clocks and the
    /// [timeout](Builder::timeout) go on.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.set_paused(false);
    }

    fn set_paused(&self, is_paused: bool) {
        let current = self.shared.current.lock();
        match &current.boot {
            Some(boot) if is_paused => boot.pause(),
            Some(boot) => boot.resume(),
            None => {}
        }
        self.shared.remotes.iter().for_each(|remote| remote.set_paused(is_paused));
        self.shared.progress.lock().is_paused = is_paused;
    }

    /// Boots the guest again, as its reset button would, and returns when the new boot has begun.
    ///
    /// RAM, vCPUs and devices are new. The console goes on and the links keep their memory; each
    /// peer sees this guest leave and arrive. No signal that was sent to the old boot reaches the
    /// new one. A guest that is paused stays so, before its first instruction.
    ///
    /// Fails if the guest has ended, or ends because it cannot boot again.
    pub fn restart(&self) -> Result<(), Error> {
        let mut progress = self.shared.progress.lock();
        // Such a guest has not run yet, so it is as a restart would leave it.
        if matches!(progress.phase, Phase::WaitingForPeers) {
            return Ok(());
        }
        progress.restarts_asked += 1;
        let ticket = progress.restarts_asked;
        self.shared.restart.raise();
        loop {
            match &progress.phase {
                _ if progress.restarts_done >= ticket => return Ok(()),
                Phase::Ended(outcome) => {
                    let Outcome::Failed(error) = outcome else {
                        return Err(Error::new(
                            ErrorKind::Ended,
                            format!("cannot restart: {outcome}"),
                        ));
                    };
                    return Err(error.clone());
                }
                _ => self.shared.changed.wait(&mut progress),
            }
        }
    }

    /// The counters so far, or the last ones if the guest has ended.
    pub fn stats(&self) -> Stats {
        let current = self.shared.current.lock();
        match &current.boot {
            Some(boot) => boot.stats().after(&current.earlier),
            None => current.earlier.clone(),
        }
    }

    /// Waits until the guest has ended and left its links.
    pub fn wait(&self) -> Outcome {
        self.wait_timeout(Duration::MAX).unwrap_or(Outcome::Stopped)
    }

    /// As [`wait`](Self::wait), but returns `None` if the guest still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Outcome> {
        self.shared.wait_for(deadline_after(timeout), |progress| match &progress.phase {
            Phase::Ended(outcome) => Some(outcome.clone()),
            _ => None,
        })
    }

    /// Returns as soon as the outcome is known, without the milliseconds that KVM takes to free a VM.
    /// Returns `None` at `deadline`, and once the count of its restores is no longer `restores`.
    pub(crate) fn wait_for_outcome(
        &self,
        deadline: Option<Instant>,
        restores: u64,
    ) -> Option<Outcome> {
        self.shared.wait_for(deadline, |progress| match &progress.phase {
            Phase::Ending(outcome) | Phase::Ended(outcome) => Some(Some(outcome.clone())),
            _ => (progress.restores != restores).then_some(None),
        })?
    }

    pub(crate) fn restores(&self) -> u64 {
        self.shared.progress.lock().restores
    }

    /// Whether it is Linux, and was told to start its agent.
    #[doc(hidden)]
    pub fn has_agent(&self) -> bool {
        self.shared.progress.lock().agent.is_some()
    }

    /// Stops the guest at once and waits for that. A guest that had ended keeps its outcome.
    pub fn stop(&self) -> Outcome {
        self.shared.stop.raise();
        self.wait()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.shared.stop.raise();
        // The thread reports its own failures as the outcome.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl PreparedGuest {
    /// Lets the guest run.
    pub(crate) fn launch(self) -> Result<Guest, Error> {
        let shared = self.shared.clone();
        Ok(Guest { shared, thread: Some(self.spawn()?) })
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").field("state", &self.state()).finish_non_exhaustive()
    }
}

//! Holding a guest and its remote processors still, to save them or to put them back.
//!
//! A system pauses all its guests, then quiesces all, and only then saves or restores each.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{ArcMutexGuard, MutexGuard, RawMutex};
use serde::{Deserialize, Serialize};
use tandem_devices::mailbox::{RemoteEntry, RemoteProcessor, RemoteState};
use tandem_devices::stream::StreamSnapshot;
use tandem_link::{EndSnapshot, SharedMemory};
use tandem_machine::{Boot, BootCheckpoint};
use tandem_spec::{Error, ErrorKind, Outcome};

use super::Guest;
use super::agent::{Agent, Conversation};
use super::diagnostics::{FaultHistory, LinkHistory};
use super::findings::SavedFindings;
use super::group::Processor;
use super::instruments::Instruments;
use super::remote::Remote;
use super::shared::{CurrentBoot, Phase, Shared};

/// How long the guest's own thread gets to let go of the agent, before we look again at who has it.
const AGENT_POLL: Duration = Duration::from_millis(5);

/// All of a guest but its links' memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct GuestCheckpoint {
    own: Running,
    remotes: Vec<SavedRemote>,
    agent: Option<Conversation>,
    findings: SavedFindings,
    /// The guest's, and then its remotes'. A boot that has faults is not kept on disk.
    #[serde(skip)]
    faults: Vec<Option<FaultHistory>>,
}

/// A processor that has a boot.
#[derive(Serialize, Deserialize)]
struct Running {
    boot: BootCheckpoint,
    ends: Vec<EndSnapshot>,
    /// The boot cache leaves these out, since it keeps no boot whose links are watched.
    #[serde(skip)]
    watches: Vec<LinkHistory>,
}

#[derive(Serialize, Deserialize)]
enum SavedRemote {
    Running(RemoteEntry, Box<Running>),
    Idle(RemoteState, StreamSnapshot),
}

/// One end of a link.
pub(crate) struct LinkEnd {
    /// Such as "link control".
    pub(crate) name: String,
    pub(crate) memory: Arc<SharedMemory>,
    pub(crate) has_mailbox_peer: bool,
}

/// A guest whose vCPUs are paused, and which can neither restart nor take a command. Dropping this
/// lets it go on.
pub(crate) struct Frozen<'a> {
    shared: &'a Shared,
    current: MutexGuard<'a, CurrentBoot>,
    agent: Option<ArcMutexGuard<RawMutex, Agent>>,
    is_quiesced: bool,
    is_restored: bool,
}

impl Guest {
    pub(crate) fn freeze(&self) -> Result<Frozen<'_>, Error> {
        let (shared, current) = (&*self.shared, self.shared.current.lock());
        let agent = loop {
            let progress = shared.progress.lock();
            match &progress.phase {
                Phase::Ending(outcome) | Phase::Ended(outcome) => {
                    return Err(Error::new(ErrorKind::Ended, outcome.to_string()));
                }
                Phase::WaitingForPeers => return Err(Error::config("it waits for its peers")),
                _ if progress.agent_users > 0 => {
                    return Err(Error::config("it runs a command, or one waits for its boot"));
                }
                _ => {}
            }
            let Some(agent) = progress.agent.clone() else { break None };
            drop(progress);
            if let Some(agent) = agent.try_lock_arc_for(AGENT_POLL) {
                break Some(agent);
            }
        };
        current.boot.iter().for_each(Boot::pause);
        for remote in &shared.remotes {
            remote.set_paused(true);
            remote.settle();
        }
        Ok(Frozen { shared, current, agent, is_quiesced: false, is_restored: false })
    }

    /// Whether the guest has a boot that has not ended.
    pub(crate) fn can_go_on(&self) -> bool {
        self.shared.current.lock().boot.as_ref().is_some_and(Boot::is_running)
    }
}

impl GuestCheckpoint {
    /// How many faults had struck by then.
    pub(crate) fn faults_struck(&self) -> usize {
        self.faults.iter().flatten().map(|history| history.struck.len()).sum()
    }
}

impl Frozen<'_> {
    /// Call when all guests of the system are frozen. Returns false if this one is between two boots,
    /// or about to be. It must then go on until its thread has seen to that.
    pub(crate) fn quiesce(&mut self) -> Result<bool, Error> {
        self.is_quiesced = true;
        self.each_boot(|boot, _| Ok(boot.devices().quiesce()?))?;
        Ok(self.current.boot.as_ref().is_some_and(Boot::is_running)
            && !self.shared.restart.is_raised())
    }

    /// Those of the guest in the order of their slots, and then those of its running remotes.
    pub(crate) fn link_ends(&self) -> Vec<LinkEnd> {
        let mut ends = Vec::new();
        let _ = self.each_boot(|boot, instruments| {
            let mut mailboxes = boot.mailboxes().iter();
            ends.extend(instruments.diagnostics.links.lock().clone().iter().map(|link| LinkEnd {
                name: link.name.clone(),
                memory: link.memory.clone(),
                has_mailbox_peer: mailboxes.next().is_some_and(|it| it.end().peer().attached),
            }));
            Ok(())
        });
        ends
    }

    pub(crate) fn save(&self) -> Result<GuestCheckpoint, Error> {
        let save_remote = |remote: &Arc<Remote>| {
            let mut running = None;
            remote.visit_boot(&mut |boot| running = Some(Running::save(boot, &remote.instruments)));
            Ok(match remote.entry.lock().zip(running.transpose()?) {
                Some((entry, running)) => SavedRemote::Running(entry, running.into()),
                None => SavedRemote::Idle(remote.state(), remote.console.save()),
            })
        };
        let Shared { instruments, remotes, watch, .. } = self.shared;
        if let Some(problem) = watch.set_up_problem() {
            return Err(problem);
        }
        instruments.note("boot", || "a checkpoint is taken".into());
        Ok(GuestCheckpoint {
            own: Running::save(self.current.get()?, instruments)?,
            remotes: remotes.iter().map(save_remote).collect::<Result<_, Error>>()?,
            agent: self.agent.as_ref().map(|agent| agent.save()),
            findings: watch.save(),
            faults: self.shared.all_faults().map(|faults| faults.history()).collect(),
        })
    }

    /// The first step of a restore. It starts and stops remotes, which writes to their links' memory.
    pub(crate) fn match_remotes(&mut self, saved: &GuestCheckpoint) -> Result<(), Error> {
        self.is_restored = true;
        self.shared.all_faults().for_each(|faults| faults.set_history(None));
        for (remote, saved) in self.shared.remotes.iter().zip(&saved.remotes) {
            match (saved, remote.state()) {
                (SavedRemote::Running(..), RemoteState::Running) => {}
                (SavedRemote::Running(entry, _), _) => remote.restart(Some(*entry)),
                (SavedRemote::Idle(..), RemoteState::Running) => remote.restart(None),
                (SavedRemote::Idle(..), _) => {}
            }
        }
        self.quiesce()?;
        self.shared.watch.set_up_problem().map_or(Ok(()), Err)
    }

    /// The last step, after the links' memory is back.
    pub(crate) fn restore(&mut self, saved: &GuestCheckpoint) -> Result<(), Error> {
        let Shared { instruments, remotes, watch, .. } = self.shared;
        saved.own.restore(self.current.get()?, instruments)?;
        for (remote, saved) in remotes.iter().zip(&saved.remotes) {
            let mut restored = Ok(());
            match saved {
                SavedRemote::Running(_, running) => {
                    remote.visit_boot(&mut |boot| {
                        restored = running.restore(boot, &remote.instruments)
                    });
                }
                SavedRemote::Idle(state, console) => {
                    *remote.state.lock() = *state;
                    remote.console.restore(console);
                }
            }
            restored?;
        }
        self.agent.iter_mut().zip(&saved.agent).for_each(|(agent, saved)| agent.restore(saved));
        watch.restore(&saved.findings);
        for (faults, history) in self.shared.all_faults().zip(&saved.faults) {
            faults.set_history(history.clone());
        }
        instruments.note("boot", || "the checkpoint is restored".into());
        Ok(())
    }

    /// Ends the guest, which a restore has left half done.
    pub(crate) fn fail(&self, error: Error) {
        self.current.boot.iter().for_each(|boot| boot.end(Outcome::Failed(error.clone())));
    }

    fn each_boot(
        &self,
        mut work: impl FnMut(&Boot, &Instruments) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut result =
            self.current.boot.iter().try_for_each(|it| work(it, &self.shared.instruments));
        for remote in &self.shared.remotes {
            remote.visit_boot(&mut |boot| {
                result = result.clone().and(work(boot, &remote.instruments));
            });
        }
        result
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if self.is_quiesced
            && let Err(error) = self.each_boot(|boot, _| Ok(boot.devices().resume()?))
        {
            self.fail(error);
        }
        let Shared { progress, remotes, watch, .. } = self.shared;
        if !progress.lock().is_paused {
            self.current.boot.iter().for_each(Boot::resume);
            remotes.iter().for_each(|remote| remote.set_paused(false));
        }
        self.agent = None;
        // The guest's thread may have found the agent taken, and its deadline may be back.
        watch.needs_service.raise();
        if self.is_restored {
            self.shared.announce(|progress| progress.restores += 1);
            watch.changed.raise();
        }
    }
}

impl Running {
    fn save(boot: &Boot, instruments: &Instruments) -> Result<Self, Error> {
        Ok(Self {
            boot: boot.save()?,
            ends: boot.mailboxes().iter().map(|mailbox| mailbox.end().save()).collect(),
            watches: instruments
                .diagnostics
                .links
                .lock()
                .iter()
                .map(|it| it.state.lock().clone())
                .collect(),
        })
    }

    fn restore(&self, boot: &Boot, instruments: &Instruments) -> Result<(), Error> {
        boot.mailboxes().iter().zip(&self.ends).for_each(|(it, saved)| it.end().restore(saved));
        boot.restore(&self.boot)?;
        let links = instruments.diagnostics.links.lock();
        links.iter().zip(&self.watches).for_each(|(it, saved)| it.state.lock().clone_from(saved));
        Ok(())
    }
}

#[cfg(feature = "boot-cache")]
impl super::PreparedGuest {
    /// Feeds `hasher` with all that decides what this guest is like once it has booted.
    pub(crate) fn fingerprint(&self, hasher: &mut dyn std::io::Write) -> std::io::Result<()> {
        self.plan.fingerprint(hasher)
    }

    /// Whether this host's clock ticks as that of the one on which `saved` was taken.
    pub(crate) fn fits(&self, saved: &GuestCheckpoint) -> bool {
        self.shared
            .current
            .lock()
            .boot
            .as_ref()
            .is_some_and(|boot| boot.has_same_tsc_rate(&saved.own.boot))
    }

    /// Whether something must see each event on its links, from the first on.
    pub(crate) fn is_observed(&self) -> bool {
        self.shared.instruments.diagnostics.is_observing()
    }
}

//! The thread that takes a guest from one boot to the next, and down at its end.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;
use tandem_devices::mailbox::RemoteProcessor;
use tandem_devices::stream::Stream;
use tandem_machine::{Boot, BootPlan};
use tandem_os::{Context, EventFlag, Role, Worker, await_readable};
use tandem_sandbox::Sandbox;
use tandem_spec::{Error, OnReset, Outcome};

use super::agent::{Agent, News};
use super::ends::Ends;
use super::findings::KernelWatch;
use super::limits::{Limits, OwnDeadline};
use super::shared::{AGENT_HANDOVER, CurrentBoot, Phase, Shared};

/// A guest that has joined its links and loaded its kernel, and has run no code.
pub(crate) struct PreparedGuest {
    pub(super) shared: Arc<Shared>,
    pub(super) plan: BootPlan,
    #[cfg(feature = "gdb")]
    pub(super) _debuggers: Vec<Worker>,
    pub(super) _remote_threads: Vec<Worker>,
    pub(super) ends: Ends,
    pub(super) limits: Limits,
    #[cfg(feature = "diagnostics")]
    pub(super) post_mortem: super::post_mortem::PostMortem,
    pub(super) on_reset: OnReset,
    /// The one that confines the guest's threads, be it the guest's own or that of the process.
    pub(super) sandbox: Option<Arc<Sandbox>>,
    #[cfg(test)]
    pub(super) dropped_in_teardown: Option<Box<dyn Send>>,
}

impl PreparedGuest {
    pub(crate) fn console(&self) -> &Stream {
        &self.shared.console
    }

    pub(crate) fn is_linux(&self) -> bool {
        self.plan.is_linux()
    }

    /// Keeps the guest before its first instruction until it is [resumed](super::Guest::resume).
    pub(crate) fn start_paused(&self) {
        self.shared.progress.lock().is_paused = true;
        self.shared.remotes.iter().for_each(|remote| remote.set_paused(true));
    }

    pub(crate) fn own_deadline(&self) -> OwnDeadline {
        self.limits.own_deadline.clone()
    }

    pub(super) fn spawn(self) -> Result<JoinHandle<()>, Error> {
        self.limits.group.rendezvous.count_running_guest();
        let sandbox = self.sandbox.clone();
        let spawn = || tandem_sandbox::spawn("tandem-guest", Role::Process, move || self.live());
        let thread = if let Some(sandbox) = sandbox { sandbox.around(spawn) } else { spawn() };
        Ok(thread.context("start a guest's thread")?)
    }

    /// A panic in the run or in the teardown becomes the outcome, so that nobody waits for ever.
    fn live(mut self) {
        let (shared, sandbox) = (self.shared.clone(), self.sandbox.clone());
        let failed = |_| Outcome::Failed(Error::panicked());
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run().unwrap_or_else(Outcome::from)));
        let outcome = outcome.unwrap_or_else(failed);
        let outcome = catch_unwind(AssertUnwindSafe(|| self.take_down(outcome)));
        let outcome = outcome.unwrap_or_else(failed);
        shared.console.close();
        shared.remotes.iter().for_each(|remote| remote.console.close());
        // A forbidden call overrules the outcome, which it may have caused.
        let violation = sandbox.and_then(|sandbox| sandbox.check().err()).map(Error::from);
        shared.announce(|it| it.phase = Phase::Ended(violation.map_or(outcome, Outcome::Failed)));
        shared.watch.changed.raise();
    }

    /// Runs boot after boot, until one is the last.
    fn run(&mut self) -> Result<Outcome, Error> {
        if matches!(self.shared.progress.lock().phase, Phase::WaitingForPeers) {
            while let awaited @ [_, ..] = &self.ends.awaited_peers()?[..] {
                if let Err(outcome) = self.wait_for_any(awaited, None) {
                    return Ok(outcome);
                }
            }
            self.shared.announce(|it| it.phase = Phase::Running);
        }
        let shared = self.shared.clone();
        let mut current = shared.current.lock();
        let mut restarts_served = 0;
        while let Some(boot) = &mut current.boot {
            let is_paused = shared.progress.lock().is_paused;
            boot.start(&self.plan, is_paused)?;
            let over = boot.over();
            shared.announce(|it| it.restarts_done = restarts_served);
            drop(current);
            let woken = self.serve_until_any([&over, &shared.restart]);
            current = shared.current.lock();

            let Some(boot) = &mut current.boot else { break };
            // If the guest has ended the boot by itself, that outcome stands.
            let outcome = boot.stop(woken.clone().err().unwrap_or(Outcome::Reset));
            self.read_last_news();
            let progress = shared.progress.lock();
            let is_asked = shared.restart.take();
            restarts_served = progress.restarts_asked;
            drop(progress);
            match woken {
                _ if outcome != Outcome::Reset => return Ok(outcome),
                _ if !is_asked && self.on_reset == OnReset::End => return Ok(outcome),
                Err(outcome) => return Ok(outcome),
                Ok(()) => self.boot_again(&mut current).map_err(|it| it.about("cannot restart"))?,
            }
        }
        Ok(Outcome::Stopped)
    }

    fn stop_remotes(&self) {
        self.shared.remotes.iter().for_each(|remote| remote.restart(None));
    }

    fn boot_again(&mut self, current: &mut CurrentBoot) -> Result<(), Error> {
        self.stop_remotes();
        self.shared.console.break_line();
        self.shared.instruments.note("boot", || "the guest restarts".into());
        if let Some(old) = current.boot.take() {
            current.earlier = old.counters().after(&current.earlier);
            old.release_links()?;
            // The peers hear of it before the slow part, which is KVM freeing the VM.
            self.ends.leave();
        }
        self.ends.rejoin(&self.limits)?;
        let Shared { console, instruments, .. } = &*self.shared;
        let boot = Boot::new(&self.plan, self.ends.lend(console.clone(), instruments))?;
        self.shared.announce(|it| it.agent = agent_of(&boot, &self.shared.watch));
        current.boot = Some(boot);
        Ok(())
    }

    /// Reads the agent's channel whenever no command does, until one of `flags` is raised. The error
    /// is why the guest must end instead.
    fn serve_until_any(&self, flags: [&EventFlag; 2]) -> Result<(), Outcome> {
        let (agent, watch) = (self.shared.progress.lock().agent.clone(), &self.shared.watch);
        loop {
            watch.needs_service.take();
            let readable = agent.as_ref().and_then(|agent| agent.try_lock()?.serve_idle());
            let awaited =
                flags.into_iter().chain([&watch.needs_service]).chain(readable.as_deref());
            self.wait_for_any(&Vec::from_iter(awaited), watch.tick())?;
            if EventFlag::raised_among(flags) != 0 {
                return Ok(());
            }
        }
    }

    /// Call when the boot has stopped. The agent's ports have closed then, so their content is finite.
    fn read_last_news(&self) {
        let agent = self.shared.progress.lock().agent.clone();
        if let Some(mut agent) = agent.as_ref().and_then(|it| it.try_lock_for(AGENT_HANDOVER)) {
            while agent.serve_idle().is_some() {}
        }
        self.shared.watch.finish_boot();
    }

    /// Waits until one of `flags` is raised or it is `wake_at`, and may return sooner. The error is
    /// why the guest must end instead.
    fn wait_for_any(&self, flags: &[&EventFlag], wake_at: Option<Instant>) -> Result<(), Outcome> {
        let stops = || self.limits.stops.iter().map(|stop| &**stop);
        let awaited = flags.iter().copied().chain(stops()).map(AsFd::as_fd);
        let alarm = self.sandbox.as_deref().map(AsFd::as_fd);
        await_readable(
            awaited.chain(alarm),
            wake_at.into_iter().chain(self.limits.deadline()).min(),
        )
        .context("wait")
        .map_err(Error::from)?;
        if let Some(sandbox) = &self.sandbox {
            sandbox.check().map_err(Error::from)?;
        }
        if EventFlag::raised_among(stops()) != 0 {
            Err(Outcome::Stopped)
        } else if self.limits.is_past_deadline() {
            Err(Outcome::TimedOut)
        } else {
            Ok(())
        }
    }

    /// Frees the VM, and then leaves the links.
    fn take_down(self, outcome: Outcome) -> Outcome {
        let Shared { instruments, watch, console, .. } = &*self.shared;
        let mut current = self.shared.current.lock();
        let mut boot = current.boot.take();
        if let Some(boot) = &mut boot {
            boot.stop(outcome.clone());
            instruments.diagnostics.check_end(boot, &outcome);
        }
        #[cfg(feature = "diagnostics")]
        let draft = self.post_mortem.begin(&self.shared, &self.limits, boot.as_ref(), &outcome);
        self.stop_remotes();
        instruments.note("boot", || outcome.to_string());
        let overruled = watch.overrule(outcome.clone());
        console.close();
        // Reading the symbols takes time, so the verdict is not kept waiting for that.
        self.shared.announce(|it| it.phase = Phase::Ending(overruled.clone()));
        #[cfg(feature = "diagnostics")]
        draft.finish();
        if let Some(boot) = &boot {
            current.earlier = boot.stats().after(&current.earlier);
        }
        drop(current);
        drop(boot);
        overruled
    }
}

pub(super) fn agent_of(boot: &Boot, watch: &Arc<KernelWatch>) -> Option<Arc<Mutex<Agent>>> {
    let (watch, bus) = (watch.clone(), Arc::downgrade(boot.bus()));
    let on_news = move |news: News| match news {
        News::Kernel(source, bytes) => watch.feed(source, bytes),
        News::SetUpProblem(problem) => watch.see_set_up_problem(problem),
        // Linux probes for many devices as it boots, and waits for none.
        News::Hello => bus.upgrade().into_iter().for_each(|bus| bus.forget_unanswered()),
    };
    Some(Arc::new(Mutex::new(Agent::new(boot.agent()?.clone(), on_news))))
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::guest::Guest;

    #[test]
    fn a_panic_in_the_teardown_is_an_outcome_and_not_a_hang() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                panic!("as a bug would");
            }
        }
        let builder = Guest::builder(concat!(env!("OUT_DIR"), "/probe.elf"));
        let mut prepared =
            PreparedGuest::new(&builder, &Arc::default(), Some(Instant::now()), &[]).unwrap();
        prepared.dropped_in_teardown = Some(Box::new(Bomb));
        let outcome = prepared.launch().unwrap().wait_timeout(Duration::from_secs(120));
        assert_eq!(outcome, Some(Outcome::Failed(Error::panicked())));
    }
}

//! A machine's life: set-up on the caller's thread, then run and teardown on its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tandem_devices::mailbox::Mailbox;
use tandem_devices::stream::Stream;
use tandem_os::{Context, EventFlag};
use tandem_sandbox::{Role, Sandbox};

use crate::assembly::{AgentPorts, Handles, Parts, Watched, assemble};
use crate::kvm::vcpu::{Registers, Vcpus};
use crate::memory::FaultClock;
use crate::tuning::pin_this_thread;
use crate::{Config, Ending, Error, Stats, Tuning, x86};

enum Phase {
    Running(Watched),
    /// The devices are gone; these were the last counters.
    Ending(Stats),
    /// Everything is freed.
    Ended(Stats, Ending),
}

struct Shared {
    handles: Handles,
    vcpus: Arc<Vcpus>,
    awaits_peers: AtomicBool,
    phase: Mutex<Phase>,
    ended: Condvar,
}

/// A running guest. Dropping it stops the guest and frees everything.
pub struct Machine {
    shared: Arc<Shared>,
    is_paused: Mutex<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Machine {
    /// Returns once the links are joined.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let deadline = config.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Vcpus::prepare_process()?;
        let (mut parts, handles) = assemble(config, deadline)?;
        let shared = Arc::new(Shared {
            handles,
            vcpus: parts.vm.vcpus.clone(),
            awaits_peers: config.wait_for_peers.into(),
            phase: Mutex::new(Phase::Running(parts.watched.clone())),
            ended: Condvar::new(),
        });
        let owner = shared.clone();
        let thread = tandem_sandbox::spawn("tandem-events", Role::Events, move || {
            let run = &owner.handles.run;
            run.guard(|| owner.run(&mut parts, deadline).unwrap_or_else(|e| run.end(e)));
            owner.take_down(parts);
        });
        let thread = Some(thread.context("start the event loop's thread")?);
        Ok(Self { shared, is_paused: Mutex::new(false), thread })
    }

    /// COM1.
    pub fn console(&self) -> &Arc<Stream> {
        &self.shared.handles.console
    }

    /// `None` for a guest that has no agent.
    pub fn agent(&self) -> Option<&AgentPorts> {
        self.shared.handles.agent.as_ref()
    }

    /// Calls `look` with the mailboxes, unless the guest has ended. It must not wait.
    pub fn with_mailboxes<T>(&self, look: impl FnOnce(&[Arc<Mailbox>]) -> T) -> Option<T> {
        if let Phase::Running(Watched { mailboxes, .. }) = &*self.shared.phase.lock() {
            Some(look(mailboxes))
        } else {
            None
        }
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// What was asked for, and what was chosen.
    pub fn tuning(&self) -> &Tuning {
        &self.shared.handles.tuning
    }

    /// Whether the guest has not started because a link has had no peer.
    pub fn awaits_peers(&self) -> bool {
        self.shared.awaits_peers.load(Ordering::Acquire)
    }

    /// As [`Self::set_paused`] left it.
    pub fn is_paused(&self) -> bool {
        *self.is_paused.lock()
    }

    /// When a pause returns, no guest code runs.
    pub fn set_paused(&self, pause: bool) {
        let mut is_paused = self.is_paused.lock();
        match (std::mem::replace(&mut *is_paused, pause), pause) {
            (false, true) => _ = self.shared.vcpus.hold(),
            (true, false) => self.shared.vcpus.release(),
            _ => {}
        }
    }

    /// Holds the vCPUs for a moment to read them.
    pub fn registers(&self) -> Vec<Registers> {
        let registers = self.shared.vcpus.hold();
        self.shared.vcpus.release();
        registers
    }

    /// Ends the run, unless it has ended. Does not wait.
    pub fn stop(&self) {
        self.shared.handles.run.end(Ending::Stopped);
    }

    /// Waits until the run is over and all is freed. `None` if `deadline` comes first.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<Ending> {
        let mut phase = self.shared.phase.lock();
        loop {
            match (&*phase, deadline) {
                (Phase::Ended(_, ending), _) => return Some(ending.clone()),
                (_, None) => self.shared.ended.wait(&mut phase),
                (_, Some(at)) if at <= Instant::now() => return None,
                (_, Some(at)) => _ = self.shared.ended.wait_until(&mut phase, at),
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
        // The thread reports its own failures as the ending.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn stats(&self) -> Stats {
        match &*self.phase.lock() {
            Phase::Running(parts) => Stats::gather(&self.handles.run.counters, parts),
            Phase::Ending(last) | Phase::Ended(last, _) => last.clone(),
        }
    }

    fn run(&self, parts: &mut Parts, deadline: Option<Instant>) -> Result<(), Error> {
        let Handles { run, tuning, .. } = &self.handles;
        pin_this_thread(&tuning.event_loop_cpus)?;
        let has_peer = |met: &EventFlag| {
            EventFlag::wait_for_any(
                [met, &run.over].into_iter().chain(parts.stops.iter().map(AsRef::as_ref)),
                deadline,
            ) == 1
        };
        let mut meetings =
            parts.links.iter().map(|it| it.met()).chain(parts.servers.iter().map(|it| it.met()));
        // If the wait is cut short, the event loop finds the reason at once.
        if !self.awaits_peers.load(Ordering::Acquire) || meetings.all(has_peer) {
            self.awaits_peers.store(false, Ordering::Release);
            for (index, vcpu) in parts.vcpus.drain(..).enumerate() {
                let (cpu, (sender, id)) = (tuning.vcpu_cpus.get(index).copied(), mpsc::channel());
                let prepare = move || {
                    let _ = sender.send(nix::unistd::gettid());
                    pin_this_thread(cpu.as_slice())
                };
                self.vcpus.spawn(vcpu, parts.bus.clone(), run.clone(), prepare)?;
                parts.watched.faults.iter().zip(id).for_each(|(clock, thread)| clock.watch(thread));
            }
        }
        let reader = parts.watched.faults.as_ref().map(FaultClock::start).transpose();
        let _reader = reader?;
        parts.event_loop.serve().unwrap_or_else(|error| run.end(error));
        Ok(())
    }

    fn take_down(&self, parts: Parts) {
        let Handles { run, console, agent, .. } = &self.handles;
        // A vCPU may be waiting for a stream's reader.
        agent.iter().flat_map(|agent| &agent.streams).chain([console]).for_each(|it| it.close());
        self.vcpus.join();

        let ending = x86::refine(run.ending().unwrap_or(Ending::Stopped), parts.vm.ram());
        let last = self.stats();
        *self.phase.lock() = Phase::Ending(last.clone());
        drop(parts);
        // It overrules an ending that it may have caused, or that came first.
        let violation = Sandbox::current().and_then(|sandbox| sandbox.violation());
        let ending = violation.map_or(ending, |why| Error::Failed(why.into()).into());
        *self.phase.lock() = Phase::Ended(last, ending);
        self.ended.notify_all();
    }
}

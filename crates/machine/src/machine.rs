//! A machine's life: set-up on the caller's thread, then run and teardown on its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use tandem_devices::host::Doing;
use tandem_devices::ivshmem::IvshmemStats;
use tandem_devices::mailbox::{Mailbox, MailboxStats};
use tandem_devices::stream::Stream;
use tandem_link::Signal;

use crate::assembly::{AgentPorts, Handles, Linked, Parts, assemble};
use crate::kvm::vcpu::{Registers, Vcpus};
use crate::{Config, Ending, Error, x86};

/// A guest's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Memory accesses that left the host's kernel for the VMM.
    pub mmio_exits: u64,
    /// Port accesses that did; the console's are among them.
    pub port_exits: u64,
    /// Times that the VMM's event loop woke up.
    pub event_loop_wakeups: u64,
    /// One for each link, in their order.
    pub mailboxes: Vec<MailboxStats>,
    /// One for each ivshmem device, in their order.
    pub ivshmem: Vec<IvshmemStats>,
}

type DeviceStats = (Vec<MailboxStats>, Vec<IvshmemStats>);

enum Phase {
    Running(Linked),
    /// The devices are gone; these were their last counters.
    Ending(DeviceStats),
    /// Everything is freed.
    Ended(DeviceStats, Ending),
}

impl Phase {
    fn stats(&self) -> DeviceStats {
        match self {
            Self::Running(Linked { mailboxes, ivshmem }) => (
                mailboxes.iter().map(|it| it.stats()).collect(),
                ivshmem.iter().map(|it| it.stats()).collect(),
            ),
            Self::Ending(last) | Self::Ended(last, _) => last.clone(),
        }
    }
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
        let (mut parts, handles) = assemble(config, deadline)?;
        let shared = Arc::new(Shared {
            handles,
            vcpus: parts.vm.vcpus.clone(),
            awaits_peers: config.wait_for_peers.into(),
            phase: Mutex::new(Phase::Running(std::mem::take(&mut parts.linked))),
            ended: Condvar::new(),
        });
        let (owner, stop) = (shared.clone(), config.stop.clone());
        let thread = std::thread::Builder::new().name("tandem-events".into()).spawn(move || {
            let run = &owner.handles.run;
            run.guard(|| {
                owner.run(&mut parts, deadline, stop.as_deref()).unwrap_or_else(|e| run.end(e))
            });
            owner.take_down(parts);
        });
        let thread = Some(thread.doing("start the event loop's thread")?);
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
        if let Phase::Running(Linked { mailboxes, .. }) = &*self.shared.phase.lock() {
            Some(look(mailboxes))
        } else {
            None
        }
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        let (mailboxes, ivshmem) = self.shared.phase.lock().stats();
        let counters = &self.shared.handles.run.counters;
        Stats {
            mmio_exits: counters.mmio_exits.get(),
            port_exits: counters.port_exits.get(),
            event_loop_wakeups: counters.event_loop_wakeups.get(),
            mailboxes,
            ivshmem,
        }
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
    fn run(
        &self,
        parts: &mut Parts,
        deadline: Option<Instant>,
        stop: Option<&Signal>,
    ) -> Result<(), Error> {
        let run = &self.handles.run;
        let has_peer = |met: &Signal| {
            Signal::wait_for_any([met, &run.over].into_iter().chain(stop), deadline) == 1
        };
        let mut meetings =
            parts.links.iter().map(|it| it.met()).chain(parts.servers.iter().map(|it| it.met()));
        // If the wait is cut short, the event loop finds the reason at once.
        if !self.awaits_peers.load(Ordering::Acquire) || meetings.all(has_peer) {
            self.awaits_peers.store(false, Ordering::Release);
            for vcpu in parts.vcpus.drain(..) {
                self.vcpus.spawn(vcpu, parts.bus.clone(), run.clone())?;
            }
        }
        Ok(parts.event_loop.serve()?)
    }

    fn take_down(&self, parts: Parts) {
        let Handles { run, console, agent } = &self.handles;
        // A vCPU may be waiting for a stream's reader.
        agent.iter().flat_map(|agent| &agent.streams).chain([console]).for_each(|it| it.close());
        self.vcpus.join();

        let ending = x86::refine(run.ending().unwrap_or(Ending::Stopped), parts.vm.ram());
        let last = self.phase.lock().stats();
        *self.phase.lock() = Phase::Ending(last.clone());
        drop(parts);
        *self.phase.lock() = Phase::Ended(last, ending);
        self.ended.notify_all();
    }
}

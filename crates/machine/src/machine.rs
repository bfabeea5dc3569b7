//! A machine's life: set-up on the caller's thread, then run and teardown on its own.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use kvm_ioctls::VcpuFd;
use parking_lot::{Condvar, Mutex};
use tandem_devices::bus::Bus;
use tandem_devices::host::{Doing, EventLoop as _};
use tandem_devices::mailbox::{Mailbox, MailboxStats};
use tandem_devices::pci::Function;
use tandem_devices::serial::{SerialOptions, SerialPort};
use tandem_link::{Membership, Signal};

use crate::event_loop::EventLoop;
use crate::kvm::vcpu::VcpuThreads;
use crate::kvm::vm::Vm;
use crate::run::Run;
use crate::{Config, Ending, Error, kvm, x86};

/// A machine's counters.
#[derive(Clone, Debug)]
pub struct Stats {
    /// Memory accesses that left the kernel.
    pub mmio_exits: u64,
    /// Port accesses that left the kernel.
    pub port_exits: u64,
    /// Times that the event loop woke up.
    pub event_loop_wakeups: u64,
    /// In the order of the links.
    pub mailboxes: Vec<MailboxStats>,
}

enum Phase {
    Running(Vec<Arc<Mailbox>>),
    /// The devices are gone; these were their last counters.
    Ending(Vec<MailboxStats>),
    /// Everything is freed.
    Ended(Vec<MailboxStats>, Ending),
}

impl Phase {
    fn mailboxes(&self) -> Vec<MailboxStats> {
        match self {
            Self::Running(mailboxes) => mailboxes.iter().map(|mailbox| mailbox.stats()).collect(),
            Self::Ending(last) | Self::Ended(last, _) => last.clone(),
        }
    }
}

struct Shared {
    run: Arc<Run>,
    console: Arc<SerialPort>,
    phase: Mutex<Phase>,
    ended: Condvar,
}

/// A running guest. Dropping it stops the guest and frees everything.
pub struct Machine {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Machine {
    /// Whatever can be refused is refused before a link is touched, so that a start that fails
    /// does not disturb a peer.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let deadline = config.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        config.check()?;
        let guest = x86::Guest::load(config)?;
        let kvm = kvm::open()?;
        guest.check_host()?;
        let run = Arc::new(Run::new()?);
        let vm = Arc::new(Vm::new(&kvm, guest.ram.clone(), run.clone())?);
        let (vcpus, windows) = guest.prepare(&kvm, &vm, config.cpus)?;

        let mut event_loop = EventLoop::new()?;
        let end_with = |ending: Ending| {
            let run = run.clone();
            Box::new(move || run.end(ending.clone()))
        };
        if let Some(deadline) = deadline {
            event_loop.at(deadline, end_with(Ending::TimedOut))?;
        }
        if let Some(stop) = &config.stop {
            event_loop.watch(stop.clone(), end_with(Ending::Stopped))?;
        }

        let (mut links, mut mailboxes) = (Vec::new(), Vec::new());
        for link in &config.links {
            let end = link.join(deadline, config.stop.as_deref())?;
            mailboxes.push(Mailbox::new(vm.clone(), &mut event_loop, end.clone(), link.mode)?);
            links.push(end);
        }
        let functions = mailboxes.iter().map(|mailbox| mailbox.clone() as Arc<dyn Function>);
        let serial =
            SerialOptions { lossless: config.lossless_console, hold_early_input: guest.is_linux };
        let (bus, console) = x86::wire(&vm, windows, serial, functions.collect())?;

        let phase = Mutex::new(Phase::Running(mailboxes));
        let shared = Arc::new(Shared { run, console, phase, ended: Condvar::new() });
        let await_peers = config.wait_for_peers.then(|| (deadline, config.stop.clone()));
        let parts = Parts { vcpus, bus, event_loop, vm, links, await_peers };
        let thread = std::thread::Builder::new().name("tandem-events".into()).spawn({
            let shared = shared.clone();
            move || parts.run_and_free(&shared)
        });
        Ok(Self { shared, thread: Some(thread.doing("start the event loop's thread")?) })
    }

    /// COM1.
    pub fn console(&self) -> &Arc<SerialPort> {
        &self.shared.console
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        let counters = &self.shared.run.counters;
        Stats {
            mmio_exits: counters.mmio_exits.get(),
            port_exits: counters.port_exits.get(),
            event_loop_wakeups: counters.event_loop_wakeups.get(),
            mailboxes: self.shared.phase.lock().mailboxes(),
        }
    }

    /// Ends the run, unless it has ended. Does not wait.
    pub fn stop(&self) {
        self.shared.run.end(Ending::Stopped);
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

/// What lives only as long as the run.
struct Parts {
    vcpus: Vec<VcpuFd>,
    bus: Arc<Bus>,
    event_loop: EventLoop,
    vm: Arc<Vm>,
    links: Vec<Membership>,
    /// With what cuts the wait short.
    await_peers: Option<(Option<Instant>, Option<Arc<Signal>>)>,
}

impl Parts {
    fn run_and_free(mut self, shared: &Shared) {
        let run = &shared.run;
        let mut threads = VcpuThreads::default();
        run.guard(|| self.run(run, &mut threads).unwrap_or_else(|error| run.end(error)));
        // A vCPU may be waiting for the console's reader.
        shared.console.close();
        threads.join();

        let ending = x86::refine(run.ending().unwrap_or(Ending::Stopped), self.vm.ram());
        let last = shared.phase.lock().mailboxes();
        *shared.phase.lock() = Phase::Ending(last.clone());
        drop(self);
        *shared.phase.lock() = Phase::Ended(last, ending);
        shared.ended.notify_all();
    }

    fn run(&mut self, run: &Arc<Run>, threads: &mut VcpuThreads) -> Result<(), Error> {
        if self.peers_came(run) {
            for vcpu in self.vcpus.drain(..) {
                threads.spawn(vcpu, self.bus.clone(), run.clone())?;
            }
        }
        Ok(self.event_loop.serve(run)?)
    }

    /// When they did not, the event loop finds the reason at once.
    fn peers_came(&self, run: &Run) -> bool {
        let Some((deadline, stop)) = &self.await_peers else { return true };
        self.links.iter().all(|link| {
            let signals = [link.met(), &run.over].into_iter().chain(stop.as_deref());
            Signal::wait_for_any(signals, *deadline) == 1
        })
    }
}

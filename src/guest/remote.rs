//! A guest's remote processors. Each has a thread that boots and stops it as the guest asks.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use parking_lot::Mutex;
use tandem_devices::mailbox::{RemoteEntry, RemoteProcessor, RemoteRole, RemoteState};
use tandem_devices::stream::Stream;
use tandem_link::{End, Event, JoinDeadline, Membership};
use tandem_machine::{Boot, BootPlan, BootResources, MailboxEnd, RemotePlan};
use tandem_os::{EventFlag, Role, Worker};
use tandem_spec::{Error, ErrorKind, GuestSpec, Outcome, RemoteprocSpec, Side};

use super::findings::KernelWatch;
use super::group::Processor;
use super::instruments::Instruments;
use crate::link::{Link, Place};

/// The new links of a guest's remote processors, each as the guest's end.
pub(super) fn links(spec: &GuestSpec) -> Vec<Link> {
    let link = |(remote, name): (&RemoteprocSpec, _)| {
        let mode = remote.mode.or(spec.mode).unwrap_or_default();
        let link = Link::at(Place::Local(Default::default(), Some(name)));
        link.mode(mode).shm_bytes(remote.memory_bytes()).side(Side::Zero)
    };
    spec.remoteproc.iter().zip(RemoteprocSpec::names(&spec.remoteproc)).map(link).collect()
}

/// What the output and the trace call the remote processor `remote` of the guest called `guest`.
pub(crate) fn qualified_name(guest: &str, remote: &str) -> String {
    if guest.is_empty() { remote.into() } else { format!("{guest}.{remote}") }
}

enum Task {
    /// Stop, and then start at the entry point if there is one.
    Restart(Option<RemoteEntry>),
    /// Only finish with a boot that is over.
    Settle,
}

/// Dropping the sender says that the task is done.
type Order = (Task, Sender<()>);

/// What the guest's threads and the remote's own thread share.
pub(super) struct Remote {
    pub(super) name: String,
    /// It goes on across the remote's boots.
    pub(super) console: Arc<Stream>,
    pub(super) instruments: Arc<Instruments>,
    pub(super) state: Mutex<RemoteState>,
    /// Where it was last started.
    pub(super) entry: Mutex<Option<RemoteEntry>>,
    orders: Sender<Order>,
    has_order: EventFlag,
    /// The current boot, and whether the guest is paused.
    boot: Mutex<(Option<Boot>, bool)>,
}

impl Remote {
    /// The processor is stopped at first. `link` is the guest's end.
    pub(super) fn spawn(
        name: String,
        link: &Link,
        plan: &BootPlan,
        is_lossless: bool,
        watch: Arc<KernelWatch>,
        instruments: Arc<Instruments>,
    ) -> Result<(Arc<Self>, Worker), Error> {
        let (orders, inbox) = mpsc::channel();
        let remote = Arc::new(Self {
            name,
            console: Stream::new(is_lossless, None),
            instruments,
            state: Mutex::default(),
            entry: Mutex::default(),
            orders,
            has_order: EventFlag::new()?,
            boot: Mutex::default(),
        });
        remote.instruments.trace_console(&remote.console);
        let thread = RemoteThread {
            remote: remote.clone(),
            plan: plan.for_remote(link.mode)?,
            link: link.clone().side(Side::One),
            membership: None,
            former_end: None,
            printed: 0,
            watch,
        };
        let worker =
            Worker::spawn("tandem-remote", Role::Process, move |stop| thread.run(&inbox, stop))?;
        Ok((remote, worker))
    }

    pub(super) fn set_paused(&self, is_paused: bool) {
        let (boot, paused) = &mut *self.boot.lock();
        *paused = is_paused;
        match boot {
            Some(boot) if is_paused => boot.pause(),
            Some(boot) => boot.resume(),
            None => {}
        }
    }

    /// When this returns, a paused remote either has a boot that can go on, or has left its link.
    pub(super) fn settle(&self) {
        self.order(Task::Settle);
    }

    fn order(&self, task: Task) {
        let (done, is_done) = mpsc::channel();
        // If the thread has ended, the order is dropped, and the wait ends at once.
        drop(self.orders.send((task, done)));
        self.has_order.raise();
        let _ = is_done.recv();
    }
}

impl Processor for Remote {
    fn visit_boot(&self, work: &mut dyn FnMut(&Boot)) {
        self.boot.lock().0.iter().for_each(work);
    }
}

impl RemoteProcessor for Remote {
    fn name(&self) -> &str {
        &self.name
    }

    fn state(&self) -> RemoteState {
        *self.state.lock()
    }

    fn restart(&self, entry: Option<RemoteEntry>) {
        self.order(Task::Restart(entry));
    }
}

struct RemoteThread {
    remote: Arc<Remote>,
    plan: RemotePlan,
    link: Link,
    /// The remote is on its link only while it runs, so that a crash is a departure for the guest.
    membership: Option<Membership>,
    former_end: Option<Arc<End>>,
    /// How many bytes its earlier boots have printed.
    printed: usize,
    watch: Arc<KernelWatch>,
}

impl RemoteThread {
    fn run(mut self, inbox: &Receiver<Order>, stop: &EventFlag) {
        while !stop.is_raised() {
            let over = self.remote.boot.lock().0.as_ref().map(Boot::over);
            let flags = [stop, &self.remote.has_order].into_iter().chain(over.as_deref());
            EventFlag::wait_for_any(flags, None);
            self.remote.has_order.take();
            let orders = Vec::from_iter(inbox.try_iter());
            if over.is_some_and(|it| it.is_raised()) {
                self.end_boot();
            }
            for (task, _done) in orders {
                let Task::Restart(entry) = task else { continue };
                self.end_boot();
                *self.remote.state.lock() = RemoteState::Stopped;
                if let Some(Err(error)) = entry.map(|entry| self.start(entry)) {
                    self.end_boot();
                    self.fail(error);
                }
            }
        }
        self.end_boot();
        self.remote.console.close();
    }

    fn start(&mut self, entry: RemoteEntry) -> Result<(), Error> {
        let deadline = JoinDeadline::new(None, &[]);
        let end = Arc::clone(self.membership.insert(match &self.former_end {
            Some(former) => self.link.rejoin(former, deadline),
            None => self.link.join(deadline),
        }?));
        self.former_end = Some(end.clone());
        // The guest waits for this start, so whatever it has signalled was for an earlier boot.
        Event::all().for_each(|event| _ = end.incoming(event).take());

        let plan = self.plan.at(end.memory(), entry)?;
        let (mode, instruments) = (self.link.mode, &self.remote.instruments);
        instruments.diagnostics.begin_boot();
        let observers = instruments.watch_mailbox(0, &self.link, &end, Some(instruments));
        instruments.note("boot", || "the remote processor starts".into());
        let mailboxes = vec![MailboxEnd { end, mode, role: RemoteRole::Remote, observers }];
        let (console, hooks) = (self.remote.console.clone(), instruments.hooks());
        let new =
            Boot::new(&plan, BootResources { console, mailboxes, ivshmem: Vec::new(), hooks })?;
        *self.remote.state.lock() = RemoteState::Running;
        *self.remote.entry.lock() = Some(entry);
        let (boot, is_paused) = &mut *self.remote.boot.lock();
        Ok(boot.insert(new).start(&plan, *is_paused)?)
    }

    /// When this returns, no code of the remote runs, and it has left the link.
    fn end_boot(&mut self) {
        let mut locked = self.remote.boot.lock();
        let outcome = locked.0.as_mut().map(|boot| boot.stop(Outcome::Stopped));
        let boot = locked.0.take();
        drop(locked);
        self.remote.console.break_line();
        let since = self.remote.console.since(self.printed, Some(Instant::now()));
        let (console, printed) = since.unwrap_or((Vec::new(), self.printed));
        self.printed = printed;
        let (instruments, mut post_mortem) = (&self.remote.instruments, Vec::new());
        if let Some((boot, outcome)) = boot.as_ref().zip(outcome.as_ref()) {
            instruments
                .note("boot", || outcome.to_string().replace("the guest", "the remote processor"));
            instruments.diagnostics.check_end(boot, outcome);
            post_mortem = instruments.diagnostics.describe_crash(boot, outcome);
        }
        match outcome {
            None => {}
            Some(Outcome::Stopped | Outcome::PoweredOff) => {
                *self.remote.state.lock() = RemoteState::Stopped
            }
            Some(Outcome::Failed(error)) if error.kind() != ErrorKind::Kvm => self.fail(error),
            Some(crash) => self.report(&crash, post_mortem, &console),
        }
        if let Some(Err(error)) = boot.as_ref().map(Boot::release_links) {
            self.fail(error.into());
        }
        self.membership = None;
    }

    fn report(&self, crash: &Outcome, post_mortem: Vec<String>, console: &[u8]) {
        let how = match crash {
            Outcome::Panicked => "it reported a fault".into(),
            other => other.to_string().replace("the guest", "it"),
        };
        let message = format!("the remote processor {} has crashed: {how}", self.remote.name);
        self.watch.add_remote_crash(message, post_mortem, console);
        *self.remote.state.lock() = RemoteState::Crashed;
    }

    /// For a failure of the host, which ends the run.
    fn fail(&self, error: Error) {
        self.watch.see_failure(error.about(format!("remote processor {}", self.remote.name)));
        *self.remote.state.lock() = RemoteState::Stopped;
    }
}

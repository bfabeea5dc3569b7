//! The event loop, on rust-vmm's event-manager. Signals on the VMM's path arrive through it.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use tandem_devices::host::{self, Result};
use tandem_os::{Context, EventFlag};
use tandem_queue::{Pace, Policy};

use crate::status::BootStatus;

struct Watch {
    flag: Arc<EventFlag>,
    handler: Box<dyn FnMut() + Send>,
}

impl MutEventSubscriber for Watch {
    fn process(&mut self, _: Events, _: &mut EventOps) {
        (self.handler)();
    }

    /// This cannot return an error, so [`EventLoop::subscribe`] registers the descriptor.
    fn init(&mut self, _: &mut EventOps) {}
}

/// Hands watches to the loop, from any thread.
pub(crate) struct Registrar {
    to_loop: mpsc::Sender<Watch>,
    has_sent: Arc<EventFlag>,
}

impl host::EventLoop for Registrar {
    fn watch(&self, flag: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>) {
        // A loop that has ended has no use for it.
        let _ = self.to_loop.send(Watch { flag, handler });
        self.has_sent.raise();
    }
}

pub(crate) struct EventLoop {
    manager: EventManager<Watch>,
    added: mpsc::Receiver<Watch>,
    has_sent: Arc<EventFlag>,
    /// Decides when to poll instead of sleeping; `None` if the loop always sleeps.
    pace: Option<Pace>,
    status: Arc<BootStatus>,
}

impl EventLoop {
    pub(crate) fn new(status: Arc<BootStatus>, may_poll: bool) -> Result<(Self, Arc<Registrar>)> {
        let manager = EventManager::new().map_err(os_error).context("create the event loop")?;
        let ((to_loop, added), has_sent) = (mpsc::channel(), Arc::new(EventFlag::new()?));
        let registrar = Arc::new(Registrar { to_loop, has_sent: has_sent.clone() });
        let pace = may_poll.then(|| Pace::new(Policy::default()));
        Ok((Self { manager, added, has_sent, pace, status }, registrar))
    }

    /// Calls handlers until the boot is over.
    pub(crate) fn run(mut self) -> Result {
        const SLEEP: i32 = -1;
        let has_sent = self.has_sent.clone();
        has_sent.take();
        self.subscribe(Watch { flag: self.status.over.clone(), handler: Box::new(|| {}) })?;
        self.subscribe(Watch {
            flag: has_sent.clone(),
            handler: Box::new(move || _ = has_sent.take()),
        })?;

        let (started, mut timeout_ms) = (Instant::now(), SLEEP);
        loop {
            while let Ok(watch) = self.added.try_recv() {
                self.subscribe(watch)?;
            }
            let count = self.manager.run_with_timeout(timeout_ms);
            let count = count.map_err(os_error).context("wait for events")?;
            if self.status.is_over() {
                return Ok(());
            }
            if count > 0 {
                self.status.counters.event_loop_wakeups.count();
            } else {
                // While it polls, the loop gives way to any thread that has work.
                std::thread::yield_now();
            }
            if let Some(pace) = &mut self.pace {
                let now = started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
                pace.note(now, count as u64);
                timeout_ms = if pace.should_poll(now) { 0 } else { SLEEP };
            }
        }
    }

    fn subscribe(&mut self, watch: Watch) -> Result {
        let events = Events::new(watch.flag.eventfd(), EventSet::IN);
        let id = self.manager.add_subscriber(watch);
        let added = self.manager.event_ops(id).and_then(|mut ops| ops.add(events));
        added.map_err(os_error).context("watch a descriptor")
    }
}

fn os_error(error: event_manager::Error) -> io::Error {
    match error {
        event_manager::Error::Epoll(errno) => errno.into(),
        other => io::Error::other(other),
    }
}

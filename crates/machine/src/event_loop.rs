//! The loop that waits on descriptors. Mode `simple` receives through it.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, RemoteEndpoint, SubscriberOps,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tandem_devices::host::{self, Doing, Result};
use tandem_link::Signal;
use tandem_queue::{Pace, Policy};

use crate::run::Run;

const FOREVER: i32 = -1;

struct Subscriber {
    /// Open for as long as it is watched.
    _source: Box<dyn AsFd + Send>,
    handler: Box<dyn FnMut() + Send>,
}

impl MutEventSubscriber for Subscriber {
    fn process(&mut self, _: Events, _: &mut EventOps) {
        (self.handler)();
    }

    // `add` registers the source, since it can report a failure.
    fn init(&mut self, _: &mut EventOps) {}
}

pub(crate) struct EventLoop {
    manager: EventManager<Subscriber>,
    /// Only if it may poll.
    pace: Option<Pace>,
    run: Arc<Run>,
}

impl EventLoop {
    pub(crate) fn new(run: Arc<Run>, may_poll: bool) -> Result<Self> {
        Ok(Self {
            manager: EventManager::new()
                .map_err(io::Error::other)
                .doing("create the event loop")?,
            pace: may_poll.then(|| Pace::new(Policy::default())),
            run,
        })
    }

    /// Calls `handler` from `deadline` on. Unlike a timeout on each wait, it costs a wait nothing.
    pub(crate) fn at(&mut self, deadline: Instant, handler: Box<dyn FnMut() + Send>) -> Result {
        let action = "set a timer";
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).doing(action)?;
        // Zero would turn the timer off.
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty()).doing(action)?;
        add(&mut self.manager, Box::new(timer), handler)
    }

    /// Returns when the run is over.
    pub(crate) fn serve(&mut self) -> Result {
        let run = &self.run;
        add(&mut self.manager, Box::new(run.over.clone()), Box::new(|| {}))?;
        let (started, mut timeout) = (Instant::now(), FOREVER);
        loop {
            let events = self.manager.run_with_timeout(timeout);
            let events = events.map_err(io::Error::other).doing("wait for events")?;
            if run.is_over() {
                return Ok(());
            }
            if events > 0 {
                run.counters.event_loop_wakeups.count();
            } else {
                // A poll gives way to any thread that has work.
                std::thread::yield_now();
            }
            if let Some(pace) = &mut self.pace {
                let now = started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
                pace.note(now, events as u64);
                timeout = if pace.should_poll(now) { 0 } else { FOREVER };
            }
        }
    }
}

fn add(
    manager: &mut dyn SubscriberOps<Subscriber = Subscriber>,
    source: Box<dyn AsFd + Send>,
    handler: Box<dyn FnMut() + Send>,
) -> Result {
    let events = Events::new_raw(source.as_fd().as_raw_fd(), EventSet::IN);
    let id = manager.add_subscriber(Subscriber { _source: source, handler });
    let added = manager.event_ops(id).and_then(|mut ops| ops.add(events));
    added.map_err(io::Error::other).doing("watch a descriptor")
}

impl host::EventLoop for EventLoop {
    fn watch(&mut self, signal: Arc<Signal>, handler: Box<dyn FnMut() + Send>) -> Result {
        add(&mut self.manager, Box::new(signal), handler)
    }

    fn remote(&self) -> Box<dyn host::EventLoop + Send> {
        Box::new(Remote { endpoint: self.manager.remote_endpoint(), run: self.run.clone() })
    }
}

struct Remote {
    endpoint: RemoteEndpoint<Subscriber>,
    run: Arc<Run>,
}

impl host::EventLoop for Remote {
    fn watch(&mut self, signal: Arc<Signal>, handler: Box<dyn FnMut() + Send>) -> Result {
        let run = self.run.clone();
        let sent = self
            .endpoint
            .fire(move |it| add(it, Box::new(signal), handler).unwrap_or_else(|e| run.end(e)));
        sent.map_err(io::Error::other).doing("reach the event loop")
    }

    fn remote(&self) -> Box<dyn host::EventLoop + Send> {
        Box::new(Self { endpoint: self.endpoint.clone(), run: self.run.clone() })
    }
}

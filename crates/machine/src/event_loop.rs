//! The loop that waits on descriptors. Mode `simple` receives through it.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tandem_devices::host::{self, Doing, Result};
use tandem_link::Signal;

use crate::run::Run;

struct Subscriber {
    /// Open for as long as it is watched.
    _source: Box<dyn AsFd + Send>,
    handler: Box<dyn FnMut() + Send>,
}

impl MutEventSubscriber for Subscriber {
    fn process(&mut self, _: Events, _: &mut EventOps) {
        (self.handler)();
    }

    // `EventLoop::add` registers the source, since it can report a failure.
    fn init(&mut self, _: &mut EventOps) {}
}

pub(crate) struct EventLoop(EventManager<Subscriber>);

impl EventLoop {
    pub(crate) fn new() -> Result<Self> {
        EventManager::new().map(Self).map_err(io::Error::other).doing("create the event loop")
    }

    /// Calls `handler` from `deadline` on. Unlike a timeout on each wait, it costs a wait nothing.
    pub(crate) fn at(&mut self, deadline: Instant, handler: Box<dyn FnMut() + Send>) -> Result {
        let action = "set a timer";
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).doing(action)?;
        // Zero would turn the timer off.
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty()).doing(action)?;
        self.add(Box::new(timer), handler)
    }

    /// Returns when the run is over.
    pub(crate) fn serve(&mut self, run: &Run) -> Result {
        self.add(Box::new(run.over.clone()), Box::new(|| {}))?;
        loop {
            let events = self.0.run().map_err(io::Error::other).doing("wait for events")?;
            if run.is_over() {
                return Ok(());
            }
            if events > 0 {
                run.counters.event_loop_wakeups.count();
            }
        }
    }

    fn add(&mut self, source: Box<dyn AsFd + Send>, handler: Box<dyn FnMut() + Send>) -> Result {
        let events = Events::new_raw(source.as_fd().as_raw_fd(), EventSet::IN);
        let id = self.0.add_subscriber(Subscriber { _source: source, handler });
        let added = self.0.event_ops(id).and_then(|mut ops| ops.add(events));
        added.map_err(io::Error::other).doing("watch a descriptor")
    }
}

impl host::EventLoop for EventLoop {
    fn watch(&mut self, signal: Arc<Signal>, handler: Box<dyn FnMut() + Send>) -> Result {
        self.add(Box::new(signal), handler)
    }
}

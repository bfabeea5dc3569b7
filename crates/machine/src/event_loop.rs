//! The event loop, on rust-vmm's event-manager. Signals on the VMM's path arrive through it.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberId, SubscriberOps,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tandem_devices::host::{self, Result};
use tandem_os::{Context, EventFlag};
use tandem_queue::{Pace, Policy};

use crate::status::{BootStatus, Counter};

struct Watch {
    fd: RawFd,
    /// It keeps `fd` open, and returns whether to go on watching it.
    handler: Box<dyn FnMut() -> bool + Send>,
}

impl Watch {
    fn of_flag(
        flag: Arc<EventFlag>,
        mut handler: impl FnMut(&EventFlag) -> bool + Send + 'static,
    ) -> Self {
        Self { fd: flag.eventfd().as_raw_fd(), handler: Box::new(move || handler(&flag)) }
    }
}

impl MutEventSubscriber for Watch {
    fn process(&mut self, events: Events, ops: &mut EventOps) {
        if !(self.handler)() {
            // epoll has just reported the descriptor, so it knows it.
            let _ = ops.remove(events);
        }
    }

    /// This cannot return an error, so [`EventLoop::subscribe`] registers the descriptor.
    fn init(&mut self, _: &mut EventOps) {}
}

enum Order {
    Add(Watch),
    Resume(RawFd),
}

/// Hands watches to the loop, from any thread.
#[derive(Clone)]
pub(crate) struct Registrar {
    to_loop: mpsc::Sender<Order>,
    has_sent: Arc<EventFlag>,
    uncounted_wakeups: Arc<Counter>,
    status: Arc<BootStatus>,
}

impl Registrar {
    fn send(&self, order: Order) {
        // A loop that has ended has no use for it.
        let _ = self.to_loop.send(order);
        self.has_sent.raise();
    }
}

impl host::EventLoop for Registrar {
    fn watch(&self, flag: Arc<EventFlag>, mut handler: Box<dyn FnMut() + Send>) {
        self.send(Order::Add(Watch::of_flag(flag, move |_| {
            handler();
            true
        })));
    }

    fn stand_in(
        &self,
        flag: Arc<EventFlag>,
        handler: Box<dyn Fn() -> bool + Send>,
    ) -> host::Rewatch {
        let uncounted_wakeups = self.uncounted_wakeups.clone();
        let watch = Watch::of_flag(flag, move |_| {
            uncounted_wakeups.count();
            handler()
        });
        let (registrar, fd) = (self.clone(), watch.fd);
        self.send(Order::Add(watch));
        Box::new(move || registrar.send(Order::Resume(fd)))
    }

    fn new_timer(&self) -> Result<Box<dyn host::Timer>> {
        let fd = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC);
        Ok(Box::new(Timer { fd: Arc::new(fd.context("create a timer")?), registrar: self.clone() }))
    }
}

struct Timer {
    fd: Arc<TimerFd>,
    registrar: Registrar,
}

impl host::Timer for Timer {
    fn now(&self) -> u64 {
        let now = nix::time::ClockId::CLOCK_MONOTONIC.now().map(Duration::from);
        now.unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX)
    }

    fn set(&self, at: Option<u64>) -> Result {
        // Zero turns a timerfd off.
        let at = Expiration::OneShot(Duration::from_nanos(at.unwrap_or(0)).into());
        self.fd.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME).context("set a timer")
    }

    fn watch(&self, handler: Box<dyn Fn() -> Result + Send>) {
        let (timer, status) = (self.fd.clone(), self.registrar.status.clone());
        let fd = timer.as_fd().as_raw_fd();
        let handler = Box::new(move || {
            let _keep_open = &timer;
            status.guard(&handler);
            true
        });
        self.registrar.send(Order::Add(Watch { fd, handler }));
    }
}

pub(crate) struct EventLoop {
    manager: EventManager<Watch>,
    subscribers: HashMap<RawFd, SubscriberId>,
    orders: mpsc::Receiver<Order>,
    has_sent: Arc<EventFlag>,
    /// Calls of handlers that serve irqfds or the loop itself. They do not count as wake-ups, which
    /// tell users whether events take the VMM's path.
    uncounted_wakeups: Arc<Counter>,
    /// Decides when to poll instead of sleeping; `None` if the loop always sleeps.
    pace: Option<Pace>,
    status: Arc<BootStatus>,
}

impl EventLoop {
    pub(crate) fn new(status: Arc<BootStatus>, may_poll: bool) -> Result<(Self, Arc<Registrar>)> {
        let manager = EventManager::new().map_err(os_error).context("create the event loop")?;
        let ((to_loop, orders), has_sent) = (mpsc::channel(), Arc::new(EventFlag::new()?));
        let (subscribers, uncounted_wakeups): (_, Arc<Counter>) = Default::default();
        let registrar = Registrar {
            to_loop,
            has_sent: has_sent.clone(),
            uncounted_wakeups: uncounted_wakeups.clone(),
            status: status.clone(),
        };
        let pace = may_poll.then(|| Pace::new(Policy::default()));
        Ok((
            Self { manager, subscribers, orders, has_sent, uncounted_wakeups, pace, status },
            registrar.into(),
        ))
    }

    /// Calls handlers until the boot is over.
    pub(crate) fn run(mut self) -> Result {
        const SLEEP: i32 = -1;
        self.has_sent.take();
        self.subscribe(Watch::of_flag(self.status.over.clone(), |_| true))?;
        let uncounted_wakeups = self.uncounted_wakeups.clone();
        self.subscribe(Watch::of_flag(self.has_sent.clone(), move |flag| {
            uncounted_wakeups.count();
            flag.take();
            true
        }))?;

        let (started, mut timeout_ms) = (Instant::now(), SLEEP);
        loop {
            while let Ok(order) = self.orders.try_recv() {
                match order {
                    Order::Add(watch) => self.subscribe(watch)?,
                    Order::Resume(fd) => self.poll(fd)?,
                }
            }
            let uncounted_before = self.uncounted_wakeups.get();
            let count = self.manager.run_with_timeout(timeout_ms);
            let count = count.map_err(os_error).context("wait for events")?;
            if self.status.is_over() {
                return Ok(());
            }
            if count as u64 > self.uncounted_wakeups.get() - uncounted_before {
                self.status.counters.event_loop_wakeups.count();
            } else if count == 0 {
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
        let fd = watch.fd;
        self.subscribers.insert(fd, self.manager.add_subscriber(watch));
        self.poll(fd)
    }

    fn poll(&mut self, fd: RawFd) -> Result {
        let (id, events) = (self.subscribers[&fd], Events::new_raw(fd, EventSet::IN));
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

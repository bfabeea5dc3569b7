//! The loop that waits on descriptors. Mode `simple` receives through it, so from a wake-up to a
//! handler there is only an index.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;
use tandem_devices::host::{self, Result};
use tandem_os::{Context, EventFlag};
use tandem_queue::{Pace, Policy};

use crate::run::Run;

struct Watch {
    /// Open for as long as it is watched.
    _source: Box<dyn AsFd + Send>,
    handler: Box<dyn FnMut() + Send>,
}

/// Adds to the loop, from any thread.
#[derive(Clone)]
struct Registrar {
    epoll: Arc<Epoll>,
    /// The way to the loop, and the index of the next watch.
    next: Arc<Mutex<(mpsc::Sender<Watch>, u64)>>,
}

impl Registrar {
    fn add(&self, source: Box<dyn AsFd + Send>, handler: Box<dyn FnMut() + Send>) -> Result {
        let (to_loop, index) = &mut *self.next.lock();
        let event = EpollEvent::new(EpollFlags::EPOLLIN, *index);
        self.epoll.add(source.as_fd(), event).context("watch a descriptor")?;
        *index += 1;
        // A loop that is gone has no use for it.
        let _ = to_loop.send(Watch { _source: source, handler });
        Ok(())
    }
}

pub(crate) struct EventLoop {
    registrar: Registrar,
    added: mpsc::Receiver<Watch>,
    /// Only if it may poll.
    pace: Option<Pace>,
    run: Arc<Run>,
}

impl EventLoop {
    pub(crate) fn new(run: Arc<Run>, may_poll: bool) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).context("create the event loop")?;
        let (to_loop, added) = mpsc::channel();
        let registrar =
            Registrar { epoll: Arc::new(epoll), next: Arc::new(Mutex::new((to_loop, 0))) };
        Ok(Self { registrar, added, pace: may_poll.then(|| Pace::new(Policy::default())), run })
    }

    /// Calls `handler` from `deadline` on. Unlike a timeout on each wait, it costs a wait nothing.
    pub(crate) fn at(&mut self, deadline: Instant, handler: Box<dyn FnMut() + Send>) -> Result {
        let action = "set a timer";
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).context(action)?;
        // Zero would turn the timer off.
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty()).context(action)?;
        self.registrar.add(Box::new(timer), handler)
    }

    /// Returns when the run is over.
    pub(crate) fn serve(&mut self) -> Result {
        let Self { registrar, added, pace, run } = self;
        registrar.add(Box::new(run.over.clone()), Box::new(|| {}))?;
        let (mut watches, mut events) = (Vec::new(), [EpollEvent::empty(); 32]);
        let (started, mut timeout) = (Instant::now(), EpollTimeout::NONE);
        loop {
            let count = match registrar.epoll.wait(&mut events, timeout) {
                Err(Errno::EINTR) => 0,
                count => count.context("wait for events")?,
            };
            for index in events[..count].iter().filter_map(|it| usize::try_from(it.data()).ok()) {
                // A watch is sent just after its descriptor is added.
                watches.extend(added.iter().take((index + 1).saturating_sub(watches.len())));
                (watches[index].handler)();
            }
            if run.is_over() {
                return Ok(());
            }
            if count > 0 {
                run.counters.event_loop_wakeups.count();
            } else {
                // A poll gives way to any thread that has work.
                std::thread::yield_now();
            }
            if let Some(pace) = pace {
                let now = started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
                pace.note(now, count as u64);
                timeout =
                    if pace.should_poll(now) { EpollTimeout::ZERO } else { EpollTimeout::NONE };
            }
        }
    }
}

impl host::EventLoop for EventLoop {
    fn watch(&mut self, signal: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>) -> Result {
        self.registrar.watch(signal, handler)
    }

    fn remote(&self) -> Box<dyn host::EventLoop + Send> {
        self.registrar.remote()
    }
}

impl host::EventLoop for Registrar {
    fn watch(&mut self, signal: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>) -> Result {
        self.add(Box::new(signal), handler)
    }

    fn remote(&self) -> Box<dyn host::EventLoop + Send> {
        Box::new(self.clone())
    }
}

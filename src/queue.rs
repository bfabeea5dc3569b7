//! Message queues in a link's shared memory, with one end in the host process.
//!
//! ```
//! use std::time::Duration;
//! use tandem::{HostPeer, Link};
//!
//! let (link, timeout) = (Link::local(), Duration::from_secs(1));
//! let (one, other) = (HostPeer::join(&link)?, HostPeer::join(&link)?);
//! one.queue(1)?.send(b"hello", timeout)?;
//! assert_eq!(other.queue(1)?.receive(&mut [0; 64], timeout)?, b"hello");
//! # Ok::<(), tandem::Error>(())
//! ```
//!
//! These are the types of the crate `tandem-queue`, which guests written in Rust use directly.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_link::{CHANNELS, SharedMemory};
use tandem_os::EventFlag;
pub use tandem_queue::{Error, Message, Policy, Poller, Slot};
use tandem_queue::{LinkNews, Platform, Region, Side};
use tandem_spec::ErrorKind;

use crate::event::Event;

/// One end of a channel, from [`HostPeer::queue`](crate::HostPeer::queue) or
/// [`IvshmemPeer::queue`](crate::IvshmemPeer::queue).
pub type Queue<'a> = tandem_queue::Queue<Doorbells<'a>>;

/// Which channels have a queue, and what wakes each when the link changes.
#[derive(Default)]
pub(crate) struct OpenQueues(Mutex<[Option<Arc<EventFlag>>; CHANNELS]>);

impl OpenQueues {
    pub(crate) fn wake(&self) {
        for signal in self.0.lock().iter().flatten() {
            signal.raise();
        }
    }
}

/// The other end of a channel, as it is at one moment.
pub(crate) struct PeerEnd {
    /// The eventfd that rings the peer. Each peer has its own, so a new one means that the peer was
    /// replaced.
    pub(crate) doorbell: Option<Arc<EventFlag>>,
    pub(crate) is_attached: bool,
}

/// What a queue needs from its link. `HostPeer` and `IvshmemPeer` each provide it.
pub(crate) struct QueueLink<'a> {
    pub(crate) memory: &'a SharedMemory,
    pub(crate) side: Side,
    pub(crate) open: &'a OpenQueues,
    pub(crate) incoming: Arc<EventFlag>,
    pub(crate) peer_end: Box<dyn Fn() -> PeerEnd + Send + Sync + 'a>,
}

impl<'a> QueueLink<'a> {
    pub(crate) fn open(self, channel: usize) -> Result<Queue<'a>, tandem_spec::Error> {
        // SAFETY: the region goes into a `Queue<'a>`, whose doorbells borrow the memory for `'a`.
        let (region, side) = (unsafe { region(self.memory, channel) }?, self.side);
        let link_changed = Arc::new(EventFlag::new()?);
        match &mut self.open.0.lock()[channel] {
            Some(_) => return Err(in_use(channel)),
            free => *free = Some(link_changed.clone()),
        }
        let known = (self.peer_end)().doorbell;
        let doorbells = Doorbells { link: self, channel, link_changed, known, rung: 0 };
        Ok(Queue::open(region, side, doorbells)?)
    }
}

pub(crate) fn wipe(
    memory: &SharedMemory,
    open: &OpenQueues,
    channel: usize,
) -> Result<(), tandem_spec::Error> {
    // SAFETY: the region is used only within this call.
    let region = unsafe { region(memory, channel) }?;
    let open = open.0.lock();
    if open[channel].is_some() {
        return Err(in_use(channel));
    }
    region.wipe();
    Ok(())
}

fn in_use(channel: usize) -> tandem_spec::Error {
    tandem_spec::Error::new(ErrorKind::Config, format!("the queue of channel {channel} is open"))
}

/// The part of `memory` that holds `channel`'s queue.
///
/// # Safety
///
/// A region has no lifetime. The caller must not use it after `memory` is dropped.
unsafe fn region(memory: &SharedMemory, channel: usize) -> Result<Region, tandem_spec::Error> {
    Event::Data(channel).checked()?;
    if !memory.is_sealed() {
        let why = "a queue needs memory that no peer can shrink, such as `tandem broker` gives";
        return Err(tandem_spec::Error::new(ErrorKind::Link, why));
    }
    let bytes = memory.bytes();
    // SAFETY: the caller keeps the mapping alive, its seal keeps it from shrinking, and it is only
    // ever reached through pointers.
    let whole = unsafe { Region::new(bytes.ptr_guard_mut().as_ptr(), bytes.len()) };
    whole.and_then(|whole| whole.channel(channel)).map_err(|_| {
        tandem_spec::Error::new(ErrorKind::Config, "queues need a shared memory of 8 KiB or more")
    })
}

/// How a [`Queue`] on the host rings and sleeps.
pub struct Doorbells<'a> {
    link: QueueLink<'a>,
    channel: usize,
    link_changed: Arc<EventFlag>,
    /// The peer's doorbell when the link was last checked.
    known: Option<Arc<EventFlag>>,
    rung: u64,
}

impl Doorbells<'_> {
    /// How many doorbells this end has rung, including the one that opening the queue rings.
    pub fn rung(&self) -> u64 {
        self.rung
    }
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

impl Platform for Doorbells<'_> {
    fn now() -> u64 {
        u64::try_from(EPOCH.elapsed().as_nanos()).unwrap_or(u64::MAX)
    }

    fn ring(&mut self) {
        self.rung += 1;
        if let Some(doorbell) = (self.link.peer_end)().doorbell {
            doorbell.raise();
        }
    }

    fn collect(&mut self) -> LinkNews {
        self.link.incoming.take();
        if !self.link_changed.take() {
            return LinkNews::Quiet;
        }
        let PeerEnd { doorbell, is_attached } = (self.link.peer_end)();
        let before = std::mem::replace(&mut self.known, doorbell);
        let is_same =
            |old: Arc<EventFlag>| self.known.as_ref().is_some_and(|it| Arc::ptr_eq(it, &old));
        match (before.is_none_or(is_same), is_attached) {
            (true, _) => LinkNews::Quiet,
            (false, true) => LinkNews::Replaced,
            (false, false) => LinkNews::Lost,
        }
    }

    fn sleep<'a>(channels: impl Iterator<Item = &'a Self>, deadline: u64)
    where
        Self: 'a,
    {
        let deadline = (deadline != u64::MAX).then(|| *EPOCH + Duration::from_nanos(deadline));
        let signals = channels.flat_map(|it| [&*it.link.incoming, &it.link_changed]);
        EventFlag::wait_for_any(signals, deadline);
    }
}

impl Drop for Doorbells<'_> {
    fn drop(&mut self) {
        self.link.open.0.lock()[self.channel] = None;
    }
}

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_os::EventFlag;

use crate::memory::{DEFAULT_SHM_SIZE, Words};
use crate::{EVENTS, Error, Event, Refusal, SharedMemory, check_shm_size};

/// Which of the two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The side that the first end takes, unless it names the other.
    Zero,
    /// The other.
    One,
}

impl Side {
    /// 0 or 1.
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The side numbered `index`, if there is one.
    pub const fn from_index(index: u32) -> Option<Self> {
        match index {
            0 => Some(Self::Zero),
            1 => Some(Self::One),
            _ => None,
        }
    }

    /// The peer's side.
    pub const fn other(self) -> Self {
        match self {
            Self::Zero => Self::One,
            Self::One => Self::Zero,
        }
    }
}

/// What an end insists on. It takes the link's for what it leaves open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The side to take.
    pub side: Option<Side>,
    /// The size of the shared memory.
    pub shm_size: Option<u64>,
}

/// One direction's eventfds, by [`Event::index`].
pub(crate) type Signals = [Arc<EventFlag>; EVENTS];

/// Fills one direction from `next`.
pub(crate) fn signals(
    mut next: impl FnMut() -> Result<EventFlag, Error>,
) -> Result<Signals, Error> {
    let signals: Vec<_> = (0..EVENTS).map(|_| next().map(Arc::new)).collect::<Result<_, _>>()?;
    Ok(std::array::from_fn(|index| signals[index].clone()))
}

fn fresh_signals() -> Result<Signals, Error> {
    signals(|| Ok(EventFlag::new()?))
}

/// All that one end needs, seen from that end.
#[derive(Debug)]
pub(crate) struct Seat {
    pub(crate) side: Side,
    pub(crate) memory: Arc<SharedMemory>,
    pub(crate) words: Arc<Words>,
    pub(crate) incoming: Signals,
    pub(crate) outgoing: Signals,
}

/// The other end at one moment: whether it is there, and how to signal it.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Whether a peer is attached.
    pub attached: bool,
    /// How many times one has attached to this end.
    pub attachments: u64,
    outgoing: Signals,
}

impl Peer {
    /// Reaches the peer, or waits for the next one.
    pub fn signal(&self, event: Event) -> &Arc<EventFlag> {
        &self.outgoing[event.index()]
    }
}

type Observer = Box<dyn FnMut(Result<&Peer, Error>) + Send>;

struct Watched {
    peer: Peer,
    observer: Option<Observer>,
    /// A failure that no observer has heard of yet.
    failure: Option<Error>,
}

/// One end of a link.
pub struct End {
    side: Side,
    memory: Arc<SharedMemory>,
    words: Arc<Words>,
    incoming: Signals,
    met: EventFlag,
    watched: Mutex<Watched>,
}

impl End {
    /// Makes a new link and takes its first end.
    pub(crate) fn first(request: Request) -> Result<Arc<Self>, Error> {
        let size = request.shm_size.unwrap_or(DEFAULT_SHM_SIZE);
        check_shm_size(size)?;
        Self::new(Seat {
            side: request.side.unwrap_or(Side::Zero),
            memory: Arc::new(SharedMemory::create("tandem-shm", size)?),
            words: Arc::new(Words::create()?),
            incoming: fresh_signals()?,
            outgoing: fresh_signals()?,
        })
    }

    /// Takes the seat that the other end offered.
    pub(crate) fn second(seat: Seat) -> Result<Arc<Self>, Error> {
        Self::new(seat).inspect(|end| end.peer_arrived())
    }

    fn new(Seat { side, memory, words, incoming, outgoing }: Seat) -> Result<Arc<Self>, Error> {
        let met = EventFlag::new()?;
        let peer = Peer { attached: false, attachments: 0, outgoing };
        let watched = Mutex::new(Watched { peer, observer: None, failure: None });
        Ok(Arc::new(Self { side, memory, words, incoming, met, watched }))
    }

    /// This end's side.
    pub fn side(&self) -> Side {
        self.side
    }

    /// The memory that both ends share.
    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    /// What the peer raises for `event`. It stays the same from one peer to the next.
    pub fn incoming(&self, event: Event) -> &Arc<EventFlag> {
        &self.incoming[event.index()]
    }

    /// Stores this end's message word. EventFlag DATA afterwards.
    pub fn store_word(&self, channel: usize, word: u32) {
        self.words.store(self.side, channel, word);
    }

    /// Stores a word as if the peer had, unless there is one: it may count on its last word.
    pub fn forge_peer_word(&self, channel: usize, word: u32) -> bool {
        let peer = &self.watched.lock().peer;
        (!peer.attached).then(|| self.words.store(self.side.other(), channel, word)).is_some()
    }

    /// The word that this side last wrote, perhaps under an earlier end.
    pub fn own_word(&self, channel: usize) -> u32 {
        self.words.load(self.side, channel)
    }

    /// The word that the other side last wrote.
    pub fn peer_word(&self, channel: usize) -> u32 {
        self.words.load(self.side.other(), channel)
    }

    /// Raised for good once a first peer has attached.
    pub fn met(&self) -> &EventFlag {
        &self.met
    }

    /// The peer as it is now.
    pub fn peer(&self) -> Peer {
        self.watched.lock().peer.clone()
    }

    /// Calls `observer` now, and at each change of the peer or failure of the link. No newcomer
    /// is admitted while it runs. It must not call [`Self::peer`].
    pub fn observe(&self, mut observer: impl FnMut(Result<&Peer, Error>) + Send + 'static) {
        let mut watched = self.watched.lock();
        let failure = watched.failure.take();
        observer(failure.map_or(Ok(&watched.peer), Err));
        watched.observer = Some(Box::new(observer));
    }

    /// The free seat, if `request` fits it.
    pub(crate) fn offer(&self, request: Request) -> Result<Seat, Refusal> {
        if request.side == Some(self.side) {
            return Err(Refusal::SideTaken(self.side));
        }
        let link = self.memory.size();
        if let Some(asked) = request.shm_size.filter(|&asked| asked != link) {
            return Err(Refusal::SizeDiffers { link, asked });
        }
        Ok(Seat {
            side: self.side.other(),
            memory: self.memory.clone(),
            words: self.words.clone(),
            incoming: self.peer().outgoing,
            outgoing: self.incoming.clone(),
        })
    }

    pub(crate) fn peer_arrived(&self) {
        self.change_peer(|peer| {
            peer.attached = true;
            peer.attachments += 1;
        });
        self.met.raise();
    }

    /// A dying VM's irqfds can outlive it and swallow signals, so its eventfds are replaced.
    pub(crate) fn peer_left(&self) {
        match fresh_signals() {
            Ok(outgoing) => self.change_peer(|peer| {
                peer.attached = false;
                peer.outgoing = outgoing;
            }),
            Err(error) => self.fail(error),
        }
    }

    pub(crate) fn fail(&self, error: Error) {
        let watched = &mut *self.watched.lock();
        match &mut watched.observer {
            Some(observer) => observer(Err(error)),
            None => watched.failure = Some(error),
        }
    }

    fn change_peer(&self, change: impl FnOnce(&mut Peer)) {
        let watched = &mut *self.watched.lock();
        change(&mut watched.peer);
        if let Some(observer) = &mut watched.observer {
            observer(Ok(&watched.peer));
        }
    }
}

/// An end that is on its link. Dropping this leaves the link.
pub struct Membership {
    end: Arc<End>,
    leave: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Membership {
    pub(crate) fn new(end: Arc<End>, leave: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { end, leave: Some(Box::new(leave)) }
    }
}

impl Deref for Membership {
    type Target = Arc<End>;

    fn deref(&self) -> &Arc<End> {
        &self.end
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The observer may hold the end, which would keep both alive.
        let observer = self.end.watched.lock().observer.take();
        drop(observer);
        if let Some(leave) = self.leave.take() {
            leave();
        }
    }
}

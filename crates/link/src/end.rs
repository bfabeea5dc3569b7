//! One end of a mailbox link, and what it knows of the other.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_os::EventFlag;
use tandem_spec::Side;

use crate::error::{Error, Refusal};
use crate::event::{CHANNELS, EVENTS, Event};
use crate::memory::{DEFAULT_SHM_SIZE, SharedMemory, Words, check_shm_size};

/// What an end requires of the link. For a field that is `None`, it accepts what the link has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The side to take.
    pub side: Option<Side>,
    /// The size of the shared memory.
    pub shm_size: Option<u64>,
}

/// One direction's eventfds, by [`Event::index`].
pub(crate) type Signals = [Arc<EventFlag>; EVENTS];

/// Builds one direction's eventfds by calling `next` for each event.
pub(crate) fn signals(
    mut next: impl FnMut() -> Result<EventFlag, Error>,
) -> Result<Signals, Error> {
    let signals: Vec<_> = (0..EVENTS).map(|_| next().map(Arc::new)).collect::<Result<_, _>>()?;
    Ok(std::array::from_fn(|index| signals[index].clone()))
}

fn fresh_signals() -> Result<Signals, Error> {
    signals(|| Ok(EventFlag::new()?))
}

/// The side, memory and eventfds that one end needs. The first end sends these to the second.
#[derive(Debug)]
pub(crate) struct EndResources {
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
    /// The eventfd that signals `event` to the peer. With no peer, the signal waits for the next
    /// one.
    pub fn signal(&self, event: Event) -> &Arc<EventFlag> {
        &self.outgoing[event.index()]
    }
}

/// What an end tells its observer.
pub enum LinkChange<'a> {
    /// The peer's current state.
    Peer(&'a Peer),
    /// The peer that left is about to come back from a restart. Signals of its old boot that still
    /// wait must be dropped, or they would be taken for signals of the new one.
    PeerRestarting,
    /// This end cannot follow the link any more.
    Failed(Error),
}

type Observer = Box<dyn FnMut(LinkChange) + Send>;

/// Sorts the signals that are sent between a peer's departure and the offer to the next one. Until
/// the sender has seen the departure, it means them for the peer that left.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Departure {
    /// There has been none, or the next peer has the eventfds already.
    None,
    Unseen,
    /// With the events that were signalled before, by [`Event::index`]. They are set aside.
    Seen([bool; EVENTS]),
}

/// The link's words, and what one end knows of its peer.
#[derive(Clone, Serialize, Deserialize)]
pub struct EndSnapshot {
    /// By side, and then by channel.
    words: [[u32; CHANNELS]; 2],
    attachments: u64,
    departure: Departure,
    /// Without a peer, the signals that wait for the next. A peer saves its own.
    outgoing: Option<[bool; EVENTS]>,
}

struct PeerState {
    peer: Peer,
    departure: Departure,
    observer: Option<Observer>,
    /// A failure that came while there was no observer. The next observer gets it.
    failure: Option<Error>,
}

/// One end of a link.
pub struct End {
    side: Side,
    memory: Arc<SharedMemory>,
    words: Arc<Words>,
    incoming: Signals,
    met: EventFlag,
    state: Mutex<PeerState>,
}

impl End {
    /// Creates the first end of a link. After a restart, `former` is the end that this one
    /// replaces, and its shared memory and message words are kept.
    pub(crate) fn first(request: Request, former: Option<&Self>) -> Result<Arc<Self>, Error> {
        let size = request.shm_size.unwrap_or(DEFAULT_SHM_SIZE);
        check_shm_size(size)?;
        let (memory, words) = match former {
            Some(former) => (former.memory.clone(), former.words.clone()),
            None => (SharedMemory::create("tandem-shm", size)?.into(), Words::create()?.into()),
        };
        Self::new(EndResources {
            side: request.side.unwrap_or(Side::Zero),
            memory,
            words,
            incoming: fresh_signals()?,
            outgoing: fresh_signals()?,
        })
    }

    /// Creates the second end, from the resources that the first end offered.
    pub(crate) fn second(resources: EndResources) -> Result<Arc<Self>, Error> {
        Self::new(resources).inspect(|end| end.peer_arrived())
    }

    fn new(
        EndResources { side, memory, words, incoming, outgoing }: EndResources,
    ) -> Result<Arc<Self>, Error> {
        let met = EventFlag::new()?;
        let peer = Peer { attached: false, attachments: 0, outgoing };
        let departure = Departure::None;
        let state = Mutex::new(PeerState { peer, departure, observer: None, failure: None });
        Ok(Arc::new(Self { side, memory, words, incoming, met, state }))
    }

    /// This end's side.
    pub fn side(&self) -> Side {
        self.side
    }

    /// The memory that both ends share.
    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    /// The page of the message words: a `u32` for each channel of side 0, and then for each of side 1.
    pub fn word_page(&self) -> &Arc<SharedMemory> {
        &self.words.0
    }

    /// The eventfd that the peer raises for `event`. It stays the same from one peer to the next.
    pub fn incoming(&self, event: Event) -> &Arc<EventFlag> {
        &self.incoming[event.index()]
    }

    /// Stores this end's message word. Signal DATA afterwards.
    pub fn store_word(&self, channel: usize, word: u32) {
        self.words.store(self.side, channel, word);
    }

    /// Stores a word as if the peer had written it, and returns whether it did. It refuses while a
    /// peer is attached, because that peer may rely on its last word.
    pub fn forge_peer_word(&self, channel: usize, word: u32) -> bool {
        let peer = &self.state.lock().peer;
        if !peer.attached {
            self.words.store(self.side.other(), channel, word);
        }
        !peer.attached
    }

    /// The word that this side last wrote, perhaps under an earlier end.
    pub fn own_word(&self, channel: usize) -> u32 {
        self.words.load(self.side, channel)
    }

    /// The word that the other side last wrote.
    pub fn peer_word(&self, channel: usize) -> u32 {
        self.words.load(self.side.other(), channel)
    }

    /// Raised when the first peer attaches, and never lowered.
    pub fn met(&self) -> &EventFlag {
        &self.met
    }

    /// The peer as it is now.
    pub fn peer(&self) -> Peer {
        self.state.lock().peer.clone()
    }

    /// Calls `observer` now, and at each change of the peer or failure of the link. No newcomer
    /// is admitted while it runs. It must not call [`Self::peer`].
    pub fn observe(&self, mut observer: impl FnMut(LinkChange) + Send + 'static) {
        let mut state = self.state.lock();
        let failure = state.failure.take();
        observer(failure.map_or(LinkChange::Peer(&state.peer), LinkChange::Failed));
        state.observer = Some(Box::new(observer));
    }

    /// Drops the observer. When this returns, it is not running and will not be called again.
    pub fn stop_observing(&self) {
        let observer = self.state.lock().observer.take();
        drop(observer);
    }

    /// Call while neither end signals.
    pub fn save(&self) -> EndSnapshot {
        let PeerState { peer, departure, .. } = &*self.state.lock();
        let words_of = |side| std::array::from_fn(|channel| self.words.load(side, channel));
        EndSnapshot {
            words: [Side::Zero, Side::One].map(words_of),
            attachments: peer.attachments,
            departure: *departure,
            outgoing: (!peer.attached).then(|| peer.outgoing.each_ref().map(|it| it.is_raised())),
        }
    }

    /// The end must have a peer if it had one then, and none otherwise. The observer may be told of a
    /// change, so restore the device afterwards.
    pub fn restore(&self, saved: &EndSnapshot) {
        for (side, words) in [Side::Zero, Side::One].into_iter().zip(saved.words) {
            (0..).zip(words).for_each(|(channel, word)| self.words.store(side, channel, word));
        }
        let peer = self.peer();
        for (flag, is_raised) in peer.outgoing.iter().zip(saved.outgoing.into_iter().flatten()) {
            if is_raised { flag.raise() } else { _ = flag.take() }
        }
        if peer.attachments == saved.attachments {
            self.state.lock().departure = saved.departure;
        } else {
            self.change_peer(saved.departure, |peer| peer.attachments = saved.attachments);
        }
    }

    /// The request with which this end asks for the same side and size again after a restart.
    pub(crate) fn rejoin_request(&self) -> Request {
        Request { side: Some(self.side), shm_size: Some(self.memory.size()) }
    }

    /// Returns the resources for the free side, if `request` matches it. `is_restart` means that
    /// the request comes from the previous peer, after a restart.
    pub(crate) fn offer(
        &self,
        request: Request,
        is_restart: bool,
    ) -> Result<EndResources, Refusal> {
        if request.side == Some(self.side) {
            return Err(Refusal::SideTaken(self.side));
        }
        let link = self.memory.size();
        if let Some(asked) = request.shm_size.filter(|&asked| asked != link) {
            return Err(Refusal::SizeDiffers { link, asked });
        }
        if is_restart {
            self.drop_held_signals();
        }
        self.sort_outgoing_signals(is_restart);
        Ok(EndResources {
            side: self.side.other(),
            memory: self.memory.clone(),
            words: self.words.clone(),
            incoming: self.peer().outgoing,
            outgoing: self.incoming.clone(),
        })
    }

    /// Records that this end's user has seen the departure of its `attachments`th peer. What it
    /// signals from now on is meant for the next peer. It must not be called from the observer.
    pub fn see_departure(&self, attachments: u64) {
        let PeerState { peer, departure, .. } = &mut *self.state.lock();
        if matches!(departure, Departure::Unseen) && peer.attachments == attachments {
            *departure = Departure::Seen(peer.outgoing.each_ref().map(|flag| flag.take()));
        }
    }

    /// A new peer gets all that was signalled while there was none. A peer that has restarted gets
    /// nothing that was meant for its old boot, and every TX_DONE was.
    fn sort_outgoing_signals(&self, is_restart: bool) {
        let PeerState { peer, departure, .. } = &mut *self.state.lock();
        let departure = std::mem::replace(departure, Departure::None);
        for event in Event::all() {
            match (departure, event) {
                (Departure::Unseen, _) | (Departure::Seen(_), Event::TxDone(_)) if is_restart => {
                    peer.signal(event).take();
                }
                (Departure::Seen(set_aside), _) if !is_restart && set_aside[event.index()] => {
                    peer.signal(event).raise();
                }
                _ => {}
            }
        }
    }

    fn drop_held_signals(&self) {
        for flag in &self.incoming {
            flag.take();
        }
        if let Some(observer) = &mut self.state.lock().observer {
            observer(LinkChange::PeerRestarting);
        }
    }

    pub(crate) fn peer_arrived(&self) {
        self.change_peer(Departure::None, |peer| {
            peer.attached = true;
            peer.attachments += 1;
        });
        self.met.raise();
    }

    /// Marks the peer as gone, and replaces the outgoing eventfds: a dying VM's irqfds can outlive
    /// it, and would swallow signals meant for the next peer.
    pub(crate) fn peer_left(&self) {
        match fresh_signals() {
            Ok(outgoing) => self.change_peer(Departure::Unseen, |peer| {
                peer.attached = false;
                peer.outgoing = outgoing;
            }),
            Err(error) => self.fail(error),
        }
    }

    pub(crate) fn fail(&self, error: Error) {
        let state = &mut *self.state.lock();
        match &mut state.observer {
            Some(observer) => observer(LinkChange::Failed(error)),
            None => state.failure = Some(error),
        }
    }

    fn change_peer(&self, departure: Departure, change: impl FnOnce(&mut Peer)) {
        let state = &mut *self.state.lock();
        state.departure = departure;
        change(&mut state.peer);
        if let Some(observer) = &mut state.observer {
            observer(LinkChange::Peer(&state.peer));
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
        // The observer may hold an `Arc` of the end, and that cycle would leak both.
        self.end.stop_observing();
        if let Some(leave) = self.leave.take() {
            leave();
        }
    }
}

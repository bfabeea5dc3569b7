//! A mailbox link's end in the host process, which lets a test stand in for a guest.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tandem_link::{EVENTS, JoinDeadline, LinkChange, Membership};
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind, Side};

use crate::event::Event;
use crate::link::{Link, memory_range};
use crate::queue::{self, OpenQueues, PeerEnd, Queue, QueueLink};
use crate::stop::{deadline_after, has_passed};

/// Something that [`HostPeer::next`] has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// The other end signalled this event.
    Event(Event),
    /// The other end came or went, perhaps more than once. [`HostPeer::is_attached`] says how it is now.
    LinkChanged,
}

struct Watch {
    /// Whether the other end is there, or why this end cannot follow it any more.
    attached: Mutex<Result<bool, Error>>,
    /// Notified when `attached` changes.
    changed: Condvar,
    /// Raised when the link changes, to wake [`HostPeer::next`].
    has_changed: Arc<EventFlag>,
    queues: OpenQueues,
}

/// One end of a link that a test drives from the host, like a scripted coprocessor.
///
/// It does only what it is told, so it can also misbehave: answer twice, never, or out of turn.
/// Dropping it leaves the link as a death would; [`join`](Self::join) again to come back.
///
/// ```
/// use std::time::Duration;
/// use tandem::{Event, HostPeer, Link};
///
/// let link = Link::local();
/// let (one, other) = (HostPeer::join(&link)?, HostPeer::join(&link)?);
/// one.send(3, 0xcafe)?;
/// assert_eq!(other.receive(3, Duration::from_secs(1))?, 0xcafe);
/// one.wait(Event::TxDone(3), Duration::from_secs(1))?;
/// # Ok::<(), tandem::Error>(())
/// ```
pub struct HostPeer {
    end: Membership,
    watch: Arc<Watch>,
    /// Where `next` looks first, so that a busy channel starves no other.
    turn: AtomicUsize,
}

impl HostPeer {
    /// Takes a free end of `link`, without waiting for the other. The link's mode does not matter here.
    pub fn join(link: &Link) -> Result<Self, Error> {
        let has_changed = Arc::new(EventFlag::new()?);
        let end = link.join(JoinDeadline::new(None, &[]));
        let end = end.map_err(|error| Error::from(error).about(&link.place))?;
        let watch = Arc::new(Watch {
            attached: Mutex::new(Ok(false)),
            changed: Condvar::new(),
            has_changed,
            queues: OpenQueues::default(),
        });
        let observer = watch.clone();
        end.observe(move |change| {
            let (attached, is_change) = match change {
                LinkChange::Peer(peer) => (Ok(peer.attached), peer.attachments > 0),
                LinkChange::Failed(error) => (Err(Error::from_cause(ErrorKind::Link, error)), true),
                // There is nothing to drop: signals wait only in the eventfds, which the end has
                // emptied.
                LinkChange::PeerRestarting => return,
            };
            *observer.attached.lock() = attached;
            observer.changed.notify_all();
            observer.queues.wake();
            if is_change {
                observer.has_changed.raise();
            }
        });
        Ok(Self { end, watch, turn: AtomicUsize::new(0) })
    }

    /// This end's side.
    pub fn side(&self) -> Side {
        self.end.side()
    }

    /// Whether the other end is there.
    pub fn is_attached(&self) -> bool {
        let attachments = self.attachments();
        let is_attached = *self.watch.attached.lock() == Ok(true);
        if !is_attached {
            self.end.see_departure(attachments);
        }
        is_attached
    }

    /// How many times the other end has attached. A restart can be over before
    /// [`is_attached`](Self::is_attached) is asked, but it always shows here.
    pub fn attachments(&self) -> u64 {
        self.end.peer().attachments
    }

    /// Waits until the other end is there. Its guest may still be booting; signals wait for it.
    pub fn wait_attached(&self, timeout: Duration) -> Result<(), Error> {
        self.wait_until_attached_is(true, "a peer", timeout)
    }

    /// Waits until the other end is not there.
    pub fn wait_detached(&self, timeout: Duration) -> Result<(), Error> {
        self.wait_until_attached_is(false, "the peer to leave", timeout)?;
        self.end.see_departure(self.attachments());
        Ok(())
    }

    /// Signals `event`, as a doorbell does. If no peer is attached, the signal waits for the next
    /// one.
    pub fn signal(&self, event: Event) -> Result<(), Error> {
        self.end.peer().signal(event.checked()?).raise();
        Ok(())
    }

    /// Stores `word` and signals DATA, as a write to the DATA register does.
    pub fn send(&self, channel: usize, word: u32) -> Result<(), Error> {
        Event::Data(channel).checked()?;
        self.end.store_word(channel, word);
        self.signal(Event::Data(channel))
    }

    /// Acknowledges the message on `channel` and sends `word` back, both to the peer that is there
    /// now. With two calls, a peer could leave after the first, and its successor get the answer.
    #[doc(hidden)]
    pub fn answer(&self, channel: usize, word: u32) -> Result<(), Error> {
        let events = [Event::TxDone(channel).checked()?, Event::Data(channel).checked()?];
        let peer = self.end.peer();
        self.end.store_word(channel, word);
        for event in events {
            peer.signal(event).raise();
        }
        Ok(())
    }

    /// Waits for `event` and consumes it. Signals that arrived since the last wait count as one.
    pub fn wait(&self, event: Event, timeout: Duration) -> Result<(), Error> {
        let (signal, deadline) = (self.end.incoming(event.checked()?), deadline_after(timeout));
        while !signal.take() {
            self.check(deadline, &event, timeout)?;
            EventFlag::wait_for_any([&**signal], deadline);
        }
        Ok(())
    }

    /// Waits for DATA, and then does what a read of the DATA register does: returns the word and
    /// signals TX_DONE.
    pub fn receive(&self, channel: usize, timeout: Duration) -> Result<u32, Error> {
        self.wait(Event::Data(channel), timeout)?;
        let word = self.word(channel)?;
        self.signal(Event::TxDone(channel)).map(|()| word)
    }

    /// Waits for any event or change of the link, and consumes it.
    pub fn next(&self, timeout: Duration) -> Result<Activity, Error> {
        let events = tandem_link::Event::all().map(|event| &**self.end.incoming(event));
        let signals: Vec<_> = events.chain([&*self.watch.has_changed]).collect();
        let deadline = deadline_after(timeout);
        loop {
            let raised = EventFlag::wait_for_any(signals.iter().copied(), deadline);
            let first = self.turn.load(Ordering::Relaxed);
            let mut turns = (first..=first + EVENTS).map(|index| index % signals.len());
            if let Some(index) =
                turns.find(|&index| raised >> index & 1 != 0 && signals[index].take())
            {
                self.turn.store(index + 1, Ordering::Relaxed);
                let event = tandem_link::Event::from_index(index).map(Event::from_link);
                return Ok(event.map_or(Activity::LinkChanged, Activity::Event));
            }
            self.check(deadline, &"an event", timeout)?;
        }
    }

    /// The word that the other end last wrote on `channel`; 1 at first. Signals nothing.
    pub fn word(&self, channel: usize) -> Result<u32, Error> {
        Event::Data(channel).checked().map(|_| self.end.peer_word(channel))
    }

    /// The size of the shared memory.
    pub fn shm_bytes(&self) -> u64 {
        self.end.memory().size()
    }

    /// Fills `into` from the shared memory at `offset`.
    pub fn read_memory(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        memory_range(self.end.memory(), offset, into.len())?.copy_to(into);
        Ok(())
    }

    /// Copies `bytes` into the shared memory at `offset`. A signal sent afterwards arrives after them.
    pub fn write_memory(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        memory_range(self.end.memory(), offset, bytes.len())?.copy_from(bytes);
        Ok(())
    }

    /// Opens this end of `channel`'s message queue, in that eighth of the shared memory. The queue
    /// takes the channel's DATA events, so do not wait for them here meanwhile.
    pub fn queue(&self, channel: usize) -> Result<Queue<'_>, Error> {
        let data = Event::Data(channel).checked()?;
        let peer_end = Box::new(move || {
            let peer = self.end.peer();
            // An end that cannot follow its link any more has lost its peer.
            let doorbell = self.watch.attached.lock().is_ok().then(|| peer.signal(data).clone());
            PeerEnd { is_attached: peer.attached && doorbell.is_some(), doorbell }
        });
        let (memory, incoming) = (self.end.memory(), self.end.incoming(data).clone());
        QueueLink { memory, side: self.side(), open: &self.watch.queues, incoming, peer_end }
            .open(channel)
    }

    /// Empties `channel`'s queue, also a corrupt one. Neither end may have it open.
    pub fn wipe_queue(&self, channel: usize) -> Result<(), Error> {
        queue::wipe(self.end.memory(), &self.watch.queues, channel)
    }

    pub(crate) fn end(&self) -> &tandem_link::End {
        &self.end
    }

    pub(crate) fn has_changed(&self) -> &Arc<EventFlag> {
        &self.watch.has_changed
    }

    fn wait_until_attached_is(
        &self,
        wanted: bool,
        awaited: &str,
        timeout: Duration,
    ) -> Result<(), Error> {
        let mut attached = self.watch.attached.lock();
        self.watch.changed.wait_while_for(&mut attached, |it| *it == Ok(!wanted), timeout);
        if *attached == Ok(wanted) {
            return Ok(());
        }
        drop(attached);
        self.check(Some(Instant::now()), &awaited, timeout)
    }

    /// Fails if the link has failed or the deadline has passed.
    fn check(
        &self,
        deadline: Option<Instant>,
        awaited: &dyn fmt::Display,
        timeout: Duration,
    ) -> Result<(), Error> {
        let attached = self.watch.attached.lock().clone()?;
        if !has_passed(deadline) {
            return Ok(());
        }
        let hint = if attached { "" } else { "; no peer is attached" };
        Err(Error::timed_out(timeout, awaited).followed_by(hint))
    }
}

impl fmt::Debug for HostPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPeer")
            .field("side", &self.side())
            .field("is_attached", &self.is_attached())
            .finish_non_exhaustive()
    }
}

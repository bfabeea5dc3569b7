//! One end's two rings and its doorbell. Nothing here waits.
//!
//! An end asks for a doorbell by incrementing a counter in its control block, called a *wish*.
//! There is one wish for messages and one for room. The peer rings once for each new value.
//!
//! Two barriers ensure that no wake-up is lost. An end that is about to sleep stores its wish and
//! then reads the ring. The peer writes the ring and then reads the wish. Each has a barrier
//! between its store and its load, so at least one of them sees the other's store.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Error;
use crate::layout::{Half, LIFE_AT, MESSAGE_WISH_AT, ROOM_WISH_AT, Side};
use crate::memory::Memory;
use crate::platform::{LinkNews, Platform};
use crate::presence::{self, Presence};
use crate::ring::{Consumer, Producer};

/// How often a polling end checks the link. The check may take a system call, so it is rare.
const LINK_CHECK_NS: u64 = 1_000_000;

/// What an end waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Want {
    /// A message.
    Message,
    /// Room for the last message that did not fit.
    Room,
    /// A message or room, whichever comes first.
    Either,
}

impl Want {
    fn message(self) -> bool {
        self != Self::Room
    }

    fn room(self) -> bool {
        self != Self::Message
    }
}

pub(crate) struct End<M: Memory, P: Platform> {
    pub(crate) memory: M,
    pub(crate) platform: P,
    pub(crate) producer: Producer,
    pub(crate) consumer: Consumer,
    own: Half,
    peer: Half,
    life: u32,
    presence: Presence,
    /// The peer has left, and no call has reported that yet.
    is_peer_gone: bool,
    next_link_check: u64,
    /// The values of the peer's wishes when we last rang for them.
    granted_message_wish: u32,
    granted_room_wish: u32,
    pub(crate) is_batching: bool,
    pub(crate) wanted_room: u32,
    /// The messages sent and received since the last wait.
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl<M: Memory, P: Platform> End<M, P> {
    pub(crate) fn open(memory: M, side: Side, mut platform: P) -> Result<Self, Error> {
        let [own, peer] = Half::both(memory.size(), side)?;
        own.check(&memory)?;
        peer.check(&memory)?;
        own.write_header(&memory);
        // Check again after the barrier: if two ends open at once with different layouts, at least
        // one of them sees the other's.
        memory.barrier();
        peer.check(&memory)?;

        let producer = Producer::resume(&memory, own, peer)?;
        let consumer = Consumer::resume(&memory, own, peer)?;
        let [peer_life, granted_message_wish, granted_room_wish] =
            [LIFE_AT, MESSAGE_WISH_AT, ROOM_WISH_AT]
                .map(|at| memory.load(peer.control + at, Acquire));
        let life = presence::opened(memory.load(own.control + LIFE_AT, Relaxed));
        memory.store(own.control + LIFE_AT, life, Release);
        platform.ring();
        Ok(Self {
            memory,
            platform,
            producer,
            consumer,
            own,
            peer,
            life,
            presence: Presence::new(peer_life),
            is_peer_gone: false,
            next_link_check: 0,
            granted_message_wish,
            granted_room_wish,
            is_batching: false,
            wanted_room: 0,
            sent: 0,
            received: 0,
        })
    }

    #[inline]
    pub(crate) fn commit(&mut self, length: u32) {
        self.producer.commit(&self.memory, length);
        self.sent += 1;
        if !self.is_batching {
            self.publish();
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, length: u32) {
        self.consumer.release(length);
        self.received += 1;
        if !self.is_batching {
            self.publish();
        }
    }

    /// Makes new messages and freed room visible to the peer, and rings if it has asked for a
    /// doorbell.
    #[inline]
    pub(crate) fn publish(&mut self) {
        let has_sent = self.producer.publish(&self.memory);
        let has_freed = self.consumer.publish(&self.memory);
        if !has_sent && !has_freed {
            return;
        }
        self.memory.barrier();
        let grant = |at: u32, granted: &mut u32| {
            let wish = self.memory.load(self.peer.control + at, Relaxed);
            core::mem::replace(granted, wish) != wish
        };
        let for_message = has_sent && grant(MESSAGE_WISH_AT, &mut self.granted_message_wish);
        let for_room = has_freed && grant(ROOM_WISH_AT, &mut self.granted_room_wish);
        if for_message || for_room {
            self.platform.ring();
        }
    }

    /// Whether a call that waits for `want` would return at once, perhaps with an error.
    #[inline]
    pub(crate) fn is_ready(&mut self, want: Want) -> bool {
        let is_ready = self.is_peer_gone
            || want.message() && self.consumer.peek(&self.memory) != Ok(None)
            || want.room() && self.producer.make_room(&self.memory, self.wanted_room) != Ok(false);
        if !is_ready {
            // The peer may be waiting for records or room that a batch or a wrap has left
            // unpublished.
            self.publish();
        }
        is_ready
    }

    /// Asks for one doorbell, and says whether it is safe to sleep until that comes.
    pub(crate) fn arm(&mut self, want: Want) -> bool {
        // Clear old doorbells before storing the wish. Afterwards, this could swallow the one we
        // ask for.
        let news = self.platform.collect();
        self.check_peer(news);
        if self.is_ready(want) {
            return false;
        }
        for (is_wanted, at) in [(want.message(), MESSAGE_WISH_AT), (want.room(), ROOM_WISH_AT)] {
            if is_wanted {
                let at = self.own.control + at;
                self.memory.store(at, self.memory.load(at, Relaxed).wrapping_add(1), Relaxed);
            }
        }
        self.memory.barrier();
        !self.is_ready(want)
    }

    /// Checks whether the peer has left. A polling end needs this, since it never calls `arm`.
    #[inline]
    pub(crate) fn watch_peer(&mut self, now: u64) {
        let mut news = LinkNews::Quiet;
        if now >= self.next_link_check {
            self.next_link_check = now.saturating_add(LINK_CHECK_NS);
            news = self.platform.collect();
        }
        self.check_peer(news);
    }

    #[inline]
    fn check_peer(&mut self, news: LinkNews) {
        let life = self.memory.load(self.peer.control + LIFE_AT, Acquire);
        self.is_peer_gone |= self.presence.has_left(life, news);
    }

    /// The error for an end that `is_ready` reported, but that then found neither a message nor
    /// room.
    pub(crate) fn empty_wakeup_error(&mut self) -> Error {
        self.publish();
        match core::mem::take(&mut self.is_peer_gone) {
            true => Error::PeerGone,
            false => Error::Corrupt("the other end took back what it had published"),
        }
    }
}

impl<M: Memory, P: Platform> Drop for End<M, P> {
    fn drop(&mut self) {
        self.publish();
        self.memory.store(self.own.control + LIFE_AT, self.life.wrapping_add(1), Release);
        self.platform.ring();
    }
}

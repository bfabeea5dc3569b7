//! The public interface: a queue, the slots and messages in it, and a poller for many queues.

use core::fmt;
use core::time::Duration;

use crate::end::{End, Want};
use crate::error::Error;
use crate::layout::Side;
use crate::pace::{Pace, Policy, nanoseconds};
use crate::platform::Platform;
use crate::region::Region;
use crate::ring;
use crate::wait::{HasEnd, find_ready, wait};

/// One end of a channel. Dropping it closes this end; what it has sent stays for the other.
///
/// Each call that can wait takes a timeout. `Duration::ZERO` never waits, and `Duration::MAX` waits
/// for ever.
pub struct Queue<P: Platform> {
    end: End<Region, P>,
    pace: Pace,
}

impl<P: Platform> Queue<P> {
    /// Takes `side` of the queue in `region`, without waiting for the other. It goes on where the
    /// side's last user stopped.
    pub fn open(region: Region, side: Side, platform: P) -> Result<Self, Error> {
        Ok(Self { end: End::open(region, side, platform)?, pace: Pace::new(Policy::default()) })
    }

    /// Sets how this end waits from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.pace = Pace::new(policy);
    }

    /// The length of the largest message that fits in the ring, in bytes.
    pub fn largest_message(&self) -> usize {
        self.end.producer.largest_message() as usize
    }

    /// The platform that the queue was opened with.
    pub fn platform(&self) -> &P {
        &self.end.platform
    }

    /// Waits for room for `length` bytes, to be written in place.
    #[inline]
    pub fn reserve(&mut self, length: usize, timeout: Duration) -> Result<Slot<'_, P>, Error> {
        let length = fit(length, self.end.producer.largest_message())?;
        self.end.await_room(length, &mut self.pace, nanoseconds(timeout))?;
        Ok(Slot { end: &mut self.end, length })
    }

    /// Waits until the other end has released every message.
    pub fn drain(&mut self, timeout: Duration) -> Result<(), Error> {
        self.end.await_room(ring::ALL, &mut self.pace, nanoseconds(timeout))
    }

    /// Waits for a message, to be read in place. It stays the next one until it is released.
    #[inline]
    pub fn peek(&mut self, timeout: Duration) -> Result<Message<'_, P>, Error> {
        let length = self.end.await_message(&mut self.pace, nanoseconds(timeout))?;
        Ok(Message { end: &mut self.end, length })
    }

    /// Sends a copy of `message`.
    #[inline]
    pub fn send(&mut self, message: &[u8], timeout: Duration) -> Result<(), Error> {
        let mut slot = self.reserve(message.len(), timeout)?;
        slot.write(0, message)?;
        slot.commit(message.len())
    }

    /// Takes the next message, and returns the part of `buffer` that holds it. A message that does
    /// not fit stays in the queue.
    #[inline]
    pub fn receive<'b>(
        &mut self,
        buffer: &'b mut [u8],
        timeout: Duration,
    ) -> Result<&'b mut [u8], Error> {
        let message = self.peek(timeout)?;
        let (length, room) = (message.len(), buffer.len());
        let filled = buffer.get_mut(..length).ok_or(Error::TooLarge { length, room })?;
        message.read(0, filled)?;
        message.release();
        Ok(filled)
    }

    /// Runs `work`, and publishes all that it sent and released in one step, with at most one
    /// doorbell. A call inside it that finds no message or no room publishes early, so that the
    /// other end can go on.
    #[inline]
    pub fn batch<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let was_batching = core::mem::replace(&mut self.end.is_batching, true);
        let result = work(self);
        self.end.is_batching = was_batching;
        if !was_batching {
            self.end.publish();
        }
        result
    }

    /// For an event loop of your own: asks for one doorbell, and says whether it is safe to sleep
    /// until that comes. Make no other call on this queue before you sleep.
    pub fn arm(&mut self, want: Want) -> bool {
        self.end.arm(want)
    }
}

impl<P: Platform> HasEnd for Queue<P> {
    type Memory = Region;
    type Platform = P;

    #[inline]
    fn end(&mut self) -> &mut End<Region, P> {
        &mut self.end
    }
}

impl<P: Platform> fmt::Debug for Queue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("region", &self.end.memory).finish_non_exhaustive()
    }
}

#[inline]
fn fit(length: usize, room: u32) -> Result<u32, Error> {
    let fitting = u32::try_from(length).ok().filter(|&length| length <= room);
    fitting.ok_or(Error::TooLarge { length, room: room as usize })
}

/// Room for one message. Dropping it sends nothing.
#[must_use = "nothing is sent until it is committed"]
pub struct Slot<'q, P: Platform> {
    end: &'q mut End<Region, P>,
    length: u32,
}

impl<P: Platform> Slot<'_, P> {
    /// A pointer to the reserved bytes, aligned to 8. It is not a slice, because a hostile peer can
    /// write to them.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.end.memory.bytes(self.end.producer.payload(), self.length as usize)
    }

    /// Copies `bytes` to `offset` in the message.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        fit(offset.saturating_add(bytes.len()), self.length)?;
        // SAFETY: the range is within the slot, and no slice points into the region.
        unsafe {
            self.as_mut_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    /// Sends the first `length` bytes.
    #[inline]
    pub fn commit(self, length: usize) -> Result<(), Error> {
        fit(length, self.length).map(|length| self.end.commit(length))
    }
}

/// A message in the ring. Dropping it leaves it there.
pub struct Message<'q, P: Platform> {
    end: &'q mut End<Region, P>,
    length: u32,
}

impl<P: Platform> Message<'_, P> {
    /// The message's length in bytes.
    pub fn len(&self) -> usize {
        self.length as usize
    }

    /// Whether the message has no bytes, which is allowed.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The bytes, aligned to 8. A hostile peer can change them, so copy what you check.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.end.memory.bytes(self.end.consumer.payload(), self.len())
    }

    /// Fills `into` from `offset` in the message.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        fit(offset.saturating_add(into.len()), self.length)?;
        // SAFETY: the range is within the message, and no slice points into the region.
        unsafe { self.as_ptr().add(offset).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Removes the message, and gives its room back to the sender.
    #[inline]
    pub fn release(self) {
        self.end.release(self.length);
    }
}

/// Serves many queues from one thread, in turn, under one policy.
#[derive(Clone, Debug)]
pub struct Poller {
    pace: Pace,
    turn: usize,
}

impl Poller {
    /// Creates a poller that waits by `policy`. It ignores the queues' own policies.
    pub fn new(policy: Policy) -> Self {
        Self { pace: Pace::new(policy), turn: 0 }
    }

    /// Waits for a queue that has a message or an error, and returns its index. That queue comes
    /// last in the next call, so a busy one starves no other.
    pub fn next<P: Platform>(
        &mut self,
        queues: &mut [Queue<P>],
        timeout: Duration,
    ) -> Result<usize, Error> {
        let index = find_ready(queues, self.turn, Want::Message)
            .or_else(|| {
                wait(queues, self.turn, Want::Message, &mut self.pace, nanoseconds(timeout))
            })
            .ok_or(Error::TimedOut)?;
        // Check the peers once a round, so that a busy queue cannot hide the death of another's
        // peer.
        if index < self.turn {
            let now = P::now();
            for queue in queues {
                queue.end.watch_peer(now);
            }
        }
        self.turn = index + 1;
        Ok(index)
    }
}

//! The loop that polls or sleeps, for one end or for many.

use crate::end::{End, Want};
use crate::error::Error;
use crate::memory::Memory;
use crate::pace::Pace;
use crate::platform::Platform;

/// How many times to poll the rings between two readings of the clock.
const SPINS: u32 = 32;
/// Messages that are closer together than this, on average, count as a stream.
const STREAM_GAP_NS: u64 = 512;
/// How long to leave the ring alone during a one-way stream, so that work accumulates.
const GATHER_NS: u64 = 4000;

/// Gives access to an [`End`], so that one loop can wait on queues and on bare ends.
pub(crate) trait HasEnd {
    type Memory: Memory;
    type Platform: Platform;

    fn end(&mut self) -> &mut End<Self::Memory, Self::Platform>;
}

impl<M: Memory, P: Platform> HasEnd for End<M, P> {
    type Memory = M;
    type Platform = P;

    #[inline]
    fn end(&mut self) -> &mut Self {
        self
    }
}

/// The index of the first ready end, searching from `turn` and wrapping around.
#[inline]
pub(crate) fn find_ready(ends: &mut [impl HasEnd], turn: usize, want: Want) -> Option<usize> {
    let turn = turn.min(ends.len());
    (turn..ends.len()).chain(0..turn).find(|&index| ends[index].end().is_ready(want))
}

/// As [`find_ready`], but waits for one.
pub(crate) fn wait<E: HasEnd>(
    ends: &mut [E],
    turn: usize,
    want: Want,
    pace: &mut Pace,
    timeout: u64,
) -> Option<usize> {
    let mut now = E::Platform::now();
    let deadline = now.saturating_add(timeout);
    let (mut sent, mut received) = (0, 0);
    for end in ends.iter_mut().map(HasEnd::end) {
        end.publish();
        sent += core::mem::take(&mut end.sent);
        received += core::mem::take(&mut end.received);
    }
    let (events, is_one_way) = match want {
        Want::Room => (sent, sent > 0 && received == 0),
        _ => (received, received > 1 && sent == 0),
    };
    let is_quick = pace.since_last_event(now) / STREAM_GAP_NS < events;
    pace.note(now, events);
    // Each poll takes the cache line away from the peer and slows it. So in a fast one-way stream,
    // pause and let work accumulate.
    if is_one_way && is_quick && pace.should_poll(now) {
        let until = deadline.min(now.saturating_add(GATHER_NS));
        while now < until {
            core::hint::spin_loop();
            now = E::Platform::now();
        }
    }
    while now < deadline {
        let mut polls = 1;
        if pace.should_poll(now) {
            for it in ends.iter_mut() {
                it.end().watch_peer(now);
            }
            polls = SPINS;
        } else if ends.iter_mut().all(|it| it.end().arm(want)) {
            E::Platform::sleep(ends.iter_mut().map(|it| &it.end().platform), deadline);
        }
        for _ in 0..polls {
            if let Some(index) = find_ready(ends, turn, want) {
                return Some(index);
            }
            core::hint::spin_loop();
        }
        now = E::Platform::now();
    }
    for it in ends.iter_mut() {
        it.end().watch_peer(now);
    }
    find_ready(ends, turn, want)
}

impl<M: Memory, P: Platform> End<M, P> {
    #[inline]
    pub(crate) fn await_room(
        &mut self,
        length: u32,
        pace: &mut Pace,
        timeout: u64,
    ) -> Result<(), Error> {
        self.wait_for(Want::Room, pace, timeout, |end| {
            let has_room = end.producer.make_room(&end.memory, length)?;
            if !has_room {
                end.wanted_room = length;
            }
            Ok(has_room.then_some(()))
        })
    }

    /// Waits for a message, and returns its length.
    #[inline]
    pub(crate) fn await_message(&mut self, pace: &mut Pace, timeout: u64) -> Result<u32, Error> {
        self.wait_for(Want::Message, pace, timeout, |end| end.consumer.peek(&end.memory))
    }

    /// Waits until `attempt` returns `Some`.
    #[inline]
    fn wait_for<T>(
        &mut self,
        want: Want,
        pace: &mut Pace,
        timeout: u64,
        attempt: impl Fn(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        if let Some(found) = attempt(self)? {
            return Ok(found);
        }
        wait(core::slice::from_mut(self), 0, want, pace, timeout).ok_or(Error::TimedOut)?;
        // Try again before reporting a departure, so that what the peer did before it left is not
        // lost.
        attempt(self)?.ok_or_else(|| self.empty_wakeup_error())
    }
}

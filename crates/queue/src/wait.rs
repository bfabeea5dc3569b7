//! The loop that polls or sleeps, for one end or for many.

use crate::end::End;
use crate::memory::Memory;
use crate::{Error, Pace, Platform, Want};

/// Looks at the rings between two looks at the clock.
const SPINS: u32 = 32;
/// Messages that come closer together than this are a stream.
const STREAM_GAP_NS: u64 = 512;
const GATHER_NS: u64 = 4000;

/// Something with an end in it.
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

/// The first of `ends` that is ready, counting from `turn` and around.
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
    // A look takes the cache line from the other end, so in a quick one-way stream, let work gather.
    if is_one_way && is_quick && pace.should_poll(now) {
        let until = deadline.min(now.saturating_add(GATHER_NS));
        while now < until {
            core::hint::spin_loop();
            now = E::Platform::now();
        }
    }
    while now < deadline {
        let mut looks = 1;
        if pace.should_poll(now) {
            ends.iter_mut().for_each(|it| it.end().watch_peer(now));
            looks = SPINS;
        } else if ends.iter_mut().all(|it| it.end().arm(want)) {
            E::Platform::sleep(ends.iter_mut().map(|it| &it.end().platform), deadline);
        }
        for _ in 0..looks {
            if let Some(index) = find_ready(ends, turn, want) {
                return Some(index);
            }
            core::hint::spin_loop();
        }
        now = E::Platform::now();
    }
    ends.iter_mut().for_each(|it| it.end().watch_peer(now));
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

    /// Returns its length.
    #[inline]
    pub(crate) fn await_message(&mut self, pace: &mut Pace, timeout: u64) -> Result<u32, Error> {
        self.wait_for(Want::Message, pace, timeout, |end| end.consumer.peek(&end.memory))
    }

    /// Waits until `attempt` gives something.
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
        // What the peer did before it left comes first.
        attempt(self)?.ok_or_else(|| self.why_ready())
    }
}

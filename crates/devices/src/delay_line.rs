//! Where incoming signals wait while a fault holds them back.
//!
//! A set of sources is a `u64` with one bit for each.

use std::time::Duration;

use crate::host::Timer;
use crate::observer::{Disturber, Effect, Source, Until};

/// Past this many, a signal merges with one of its source that waits already.
const MOST_WAITING: usize = 1024;
/// A peer can put any count into an eventfd. Of the signals in one read, only this many are told apart.
const MOST_AT_ONCE: u64 = 256;
/// How long after the signal that has overtaken it a reordered one comes, in nanoseconds.
const OVERTAKEN_BY: u64 = 50_000;

#[derive(Clone, Debug, PartialEq)]
struct Waiting {
    source: usize,
    until: Until,
    /// On the timer's clock or, while the line stands still, from then on.
    due: u64,
}

/// The signals that a snapshot has caught in the line.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DelayLineState {
    waiting: Vec<Waiting>,
    /// Those that have come while the line stood still, and have not been counted yet.
    uncounted: Vec<(usize, Source, u64)>,
}

pub(crate) struct DelayLine {
    disturber: Disturber,
    timer: Box<dyn Timer>,
    state: DelayLineState,
    is_still: bool,
    alarm: Option<u64>,
}

impl DelayLine {
    /// Whenever `timer` goes off, call [`Self::forget_alarm`] and then [`Self::release`].
    pub(crate) fn new(disturber: Disturber, timer: Box<dyn Timer>) -> Self {
        Self { disturber, timer, state: DelayLineState::default(), is_still: false, alarm: None }
    }

    /// Takes in `count` signals of `source`, which observers call `name`. Returns the sources that
    /// pass now.
    pub(crate) fn admit(&mut self, source: usize, name: Source, count: u64) -> u64 {
        let uncounted = &mut self.state.uncounted;
        if !self.is_still {
            return (0..count.min(MOST_AT_ONCE))
                .fold(0, |all, _| all | self.admit_one(source, name));
        }
        match uncounted.iter_mut().find(|it| it.0 == source) {
            Some((.., earlier)) => *earlier = earlier.saturating_add(count),
            None => uncounted.push((source, name, count)),
        }
        0
    }

    fn admit_one(&mut self, source: usize, name: Source) -> u64 {
        let (now, effects) = (self.timer.now(), (self.disturber)(name));
        let is_withheld = |it: &Waiting| it.source == source && it.until == Until::WithholdEnds;
        let is_behind_withheld = self.state.waiting.iter().any(is_withheld);
        let mut passes = !is_behind_withheld;
        for effect in effects {
            passes &= matches!(effect, Effect::Invent(..));
            match effect {
                Effect::Hold(until, time) if !is_behind_withheld => {
                    self.hold(source, until, now, time)
                }
                Effect::Invent(made_up, time) => self.hold(made_up.index(), Until::Time, now, time),
                _ => {}
            }
        }
        for waiting in self.state.waiting.iter_mut().filter(|_| passes) {
            match waiting.until {
                Until::NextOfSource if waiting.source == source => waiting.due = now,
                Until::Overtaken if waiting.source != source => {
                    waiting.due = waiting.due.min(now + OVERTAKEN_BY);
                }
                _ => {}
            }
        }
        u64::from(passes) << source
    }

    fn hold(&mut self, source: usize, until: Until, now: u64, time: Duration) {
        let waiting = &mut self.state.waiting;
        if source < 64
            && (waiting.len() < MOST_WAITING || waiting.iter().all(|it| it.source != source))
        {
            let due = now.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX));
            waiting.push(Waiting { source, until, due });
        }
    }

    /// Returns the sources whose time has come, and sets the timer for the next.
    pub(crate) fn release(&mut self) -> u64 {
        let (now, mut released) = (self.timer.now(), 0);
        if !self.is_still {
            for (source, name, count) in std::mem::take(&mut self.state.uncounted) {
                released |= self.admit(source, name, count);
            }
            let due = self.state.waiting.extract_if(.., |it| it.due <= now);
            released = due.fold(released, |all, it| all | 1 << it.source);
        }
        // A timer takes no time as late as that of a signal which is withheld for good.
        let next = self.state.waiting.iter().map(|it| it.due).filter(|&it| it < 1 << 62).min();
        let alarm = next.filter(|_| !self.is_still);
        if std::mem::replace(&mut self.alarm, alarm) != alarm {
            // It fails only for a time that is out of range.
            let _ = self.timer.set(alarm);
        }
        released
    }

    /// Makes the next release set the timer, which is what clears its expiry.
    pub(crate) fn forget_alarm(&mut self) {
        self.alarm = Some(0);
    }

    /// Makes every held signal due now, except withheld ones, so that the guest gets a peer's signals
    /// before it learns that the peer has left.
    pub(crate) fn hurry(&mut self) {
        let late = self.state.waiting.iter_mut().filter(|it| it.until != Until::WithholdEnds);
        late.for_each(|it| it.due = 0);
    }

    pub(crate) fn discard(&mut self, sources: u64) {
        self.state.waiting.retain(|it| sources >> it.source & 1 == 0);
        self.state.uncounted.retain(|it| sources >> it.0 & 1 == 0);
    }

    /// While the line stands still, its time does not pass, and no fault strikes.
    pub(crate) fn set_still(&mut self, is_still: bool) {
        if std::mem::replace(&mut self.is_still, is_still) != is_still {
            let now = self.timer.now();
            let shift = if is_still { u64::saturating_sub } else { u64::saturating_add };
            self.state.waiting.iter_mut().for_each(|it| it.due = shift(it.due, now));
        }
    }

    /// To be read or replaced while the line stands still.
    pub(crate) fn state(&mut self) -> &mut DelayLineState {
        &mut self.state
    }
}

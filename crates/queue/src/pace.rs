//! When to poll and when to sleep.

use core::time::Duration;

/// The bounds on how many events the rate is measured over.
const MIN_WINDOW: u64 = 8;
const MAX_WINDOW: u64 = 8192;
/// A period of polling that sees fewer events than this was not worth starting.
const MIN_USEFUL_EVENTS: u64 = 16;

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

/// How an end waits. Each end chooses for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Sleeps whenever there is nothing to do.
    Interrupts,
    /// Never sleeps. It needs a CPU of its own.
    Polling,
    /// Polls while work keeps coming. This is the default, with 5,000 a second and 500 µs.
    Adaptive {
        /// Polling starts at this many events a second.
        poll_start_rate: u32,
        /// Polling stops after this long without an event.
        poll_stop_idle: Duration,
    },
}

impl Default for Policy {
    fn default() -> Self {
        Self::Adaptive { poll_start_rate: 5000, poll_stop_idle: Duration::from_micros(500) }
    }
}

/// The state of a [`Policy`]: it decides from recent events whether to poll or to sleep. Each queue
/// has its own, and other loops can use one too. Times are nanoseconds since any fixed moment.
#[derive(Clone, Debug)]
pub struct Pace {
    start_rate: Option<u64>,
    stop_idle: u64,
    is_polling: bool,
    last_event: u64,
    /// The number of events since `counted_from`.
    events: u64,
    counted_from: u64,
    window: u64,
}

impl Pace {
    /// An adaptive policy starts out sleeping, not polling.
    pub fn new(policy: Policy) -> Self {
        let (start_rate, stop_idle) = match policy {
            Policy::Adaptive { poll_start_rate, poll_stop_idle } => {
                (Some(poll_start_rate.into()), nanoseconds(poll_stop_idle))
            }
            Policy::Interrupts | Policy::Polling => (None, u64::MAX),
        };
        Self {
            start_rate,
            stop_idle,
            is_polling: policy == Policy::Polling,
            last_event: 0,
            events: 0,
            counted_from: 0,
            window: MIN_WINDOW,
        }
    }

    /// Records that `events` events have happened since the last call.
    #[inline]
    pub fn note(&mut self, now: u64, events: u64) {
        if events == 0 {
            return;
        }
        // Stop polling if the events were far apart on average, as when this thread was
        // descheduled.
        self.stop_after(now, self.stop_idle.saturating_mul(events));
        (self.last_event, self.events) = (now, self.events.saturating_add(events));
        if let Some(start_rate) = self.start_rate
            && !self.is_polling
            && self.events >= self.window
        {
            let needed = start_rate.saturating_mul(now.saturating_sub(self.counted_from));
            self.is_polling = self.events.saturating_mul(1_000_000_000) >= needed;
            (self.events, self.counted_from) = (0, now);
        }
    }

    #[inline]
    pub(crate) fn since_last_event(&self, now: u64) -> u64 {
        now.saturating_sub(self.last_event)
    }

    /// Returns true if the caller should poll again, and false if it should sleep.
    #[inline]
    pub fn should_poll(&mut self, now: u64) -> bool {
        self.stop_after(now, self.stop_idle);
        self.is_polling
    }

    #[inline]
    fn stop_after(&mut self, now: u64, idle: u64) {
        if self.is_polling && self.since_last_event(now) >= idle {
            // If both ends share a CPU, polling only delays the peer. So after each period of
            // polling that did not pay, measure for longer before trying again.
            self.window = match self.events {
                MIN_USEFUL_EVENTS.. => MIN_WINDOW,
                _ => (4 * self.window).min(MAX_WINDOW),
            };
            (self.is_polling, self.events, self.counted_from) = (false, 0, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives `pace` events that are `gap` ns apart. Returns after how many of them it polled.
    fn feed(pace: &mut Pace, now: &mut u64, gap: u64, count: usize) -> usize {
        let polls_after_one = |_: &usize| {
            *now += gap;
            pace.note(*now, 1);
            pace.should_poll(*now)
        };
        (0..count).filter(polls_after_one).count()
    }

    #[test]
    fn adaptive_starts_at_the_rate_and_stops_at_the_idle_time() {
        let (pace, now) = (&mut Pace::new(Policy::default()), &mut 0);
        assert_eq!(feed(pace, now, 200_001, 800), 0);
        assert_eq!(feed(pace, now, 200_000, 100), 93);
        assert_eq!(feed(pace, now, 499_999, 100), 100);
        assert!(pace.should_poll(*now + 499_999) && !pace.should_poll(*now + 500_000));
    }

    #[test]
    fn the_other_policies_ignore_the_load() {
        for gap in [1, 1 << 40] {
            assert_eq!(feed(&mut Pace::new(Policy::Interrupts), &mut 0, gap, 100), 0);
            assert_eq!(feed(&mut Pace::new(Policy::Polling), &mut 0, gap, 100), 100);
        }
    }

    #[test]
    fn polling_that_never_pays_becomes_rare_and_recovers() {
        let (pace, now) = (&mut Pace::new(Policy::default()), &mut 0);
        let mut polling_periods = 0;
        for _ in 0..100_000 {
            // Model a shared CPU: the next event comes only after we stop polling.
            if feed(pace, now, 50_000, 1) == 1 {
                polling_periods += 1;
                *now += 500_000;
            }
        }
        assert!((10..20).contains(&polling_periods), "{polling_periods}");
        assert!(feed(pace, now, 50_000, 10_000) > 1000);
        assert!(feed(pace, now, 1_000_000, 1) == 0 && feed(pace, now, 50_000, 16) > 0);
    }
}

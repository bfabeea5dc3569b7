//! Spacing out the detaches of irqfds and the changes of routes, on hosts before Linux 6.11.
//!
//! There, the detach of an irqfd waits for an SRCU grace period that takes timer ticks, unless the
//! kernel finds SRCU idle and expedites it. It is idle once its worker has finished with the last
//! grace period, and 25 µs have passed. A write to IEN detaches up to 16 irqfds in a row.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The default of the kernel's `srcutree.exp_holdoff`.
const HOLDOFF: Duration = Duration::from_micros(25);
/// A call that comes later than this after the last finds the worker done.
const IN_A_ROW: Duration = Duration::from_millis(1);

pub(super) struct Pacer {
    is_needed: bool,
    last_end: Mutex<Option<Instant>>,
}

impl Pacer {
    pub(super) fn new(is_needed: bool) -> Self {
        Self { is_needed, last_end: Mutex::default() }
    }

    /// Makes a call that waits for a grace period.
    pub(super) fn pace<T>(&self, call: impl FnOnce() -> T) -> T {
        let last_end = *self.last_end.lock();
        if let Some(last_end) = last_end.filter(|it| self.is_needed && it.elapsed() < IN_A_ROW) {
            // The worker may be waiting for this CPU, even if the time has passed.
            std::thread::yield_now();
            while last_end.elapsed() < HOLDOFF {
                std::thread::yield_now();
            }
        }
        let result = call();
        *self.last_end.lock() = Some(Instant::now());
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_in_a_row_are_a_holdoff_apart() {
        let pacer = Pacer::new(true);
        let times = [(); 20].map(|()| pacer.pace(Instant::now));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= HOLDOFF));
    }
}

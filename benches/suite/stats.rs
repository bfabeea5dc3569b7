//! Medians, their spread, and verdicts that allow for it.

use serde::{Deserialize, Serialize};

/// Two runs on one host differ by this much, however steady each one is.
const DRIFT: f64 = 1.1;
/// With fewer rounds, nothing is known of the noise.
const FEWEST_ROUNDS: usize = 3;

/// A median, and a range that holds the true one with 95% confidence. Up to 8 rounds, that is all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Lower,
    Higher,
    WithinNoise,
    TooFewRounds,
}

impl Estimate {
    /// Panics if `values` is empty.
    pub fn of(values: &[f64]) -> Self {
        let (mut sorted, count) = (values.to_vec(), values.len());
        sorted.sort_by(f64::total_cmp);
        // The sign test: each value is below the true median with a chance of one half. So leave out
        // as many values at each end as keep that binomial tail within 2.5%.
        let (mut rank, mut ln_chance, mut tail) = (0, count as f64 * 0.5f64.ln(), 0.0);
        while tail + ln_chance.exp() <= 0.025 {
            tail += ln_chance.exp();
            rank += 1;
            ln_chance += ((count + 1 - rank) as f64 / rank as f64).ln();
        }
        let outside = rank.max(1) - 1;
        let median = (sorted[(count - 1) / 2] + sorted[count / 2]) / 2.0;
        Self { median, low: sorted[outside], high: sorted[count - 1 - outside] }
    }
}

pub fn change(before: &[f64], after: &[f64]) -> Change {
    if before.len().min(after.len()) < FEWEST_ROUNDS {
        return Change::TooFewRounds;
    }
    let (before, after) = (Estimate::of(before), Estimate::of(after));
    let is_above = |a: Estimate, b: Estimate| a.low > b.high && a.median > b.median * DRIFT;
    match (is_above(after, before), is_above(before, after)) {
        (true, _) => Change::Higher,
        (_, true) => Change::Lower,
        _ => Change::WithinNoise,
    }
}

/// The percentile by nearest rank. Panics if `samples` is empty.
pub fn percentile(samples: &[u64], percent: usize) -> u64 {
    let rank = (samples.len() * percent).div_ceil(100).max(1) - 1;
    *samples.to_vec().select_nth_unstable(rank).1
}

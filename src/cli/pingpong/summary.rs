//! One row of the table.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Summary {
    version: u32,
    path: String,
    device: &'static str,
    host: String,
    iterations: usize,
    min_ns: u64,
    p50_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
    exits_per_round_trip: f64,
    wakeups_per_round_trip: f64,
}

/// The raw measurements of one row.
#[derive(Default)]
pub struct Measurement {
    /// The time of each round trip, in nanoseconds.
    pub samples: Vec<u64>,
    /// Round trips that were made, but not timed.
    pub warm_up: u32,
    /// This and `wakeups` are totals for both VMMs over their whole runs.
    pub mmio_exits: u64,
    pub wakeups: u64,
}

impl Summary {
    pub const HEADING: &str =
        "path        min µs    p50 µs    p99 µs  p99.9 µs    max µs   exits  wake-ups";

    /// `measured` must have at least one sample.
    pub fn new(
        path: String,
        device: &'static str,
        host: String,
        mut measured: Measurement,
    ) -> Self {
        let samples = &mut measured.samples;
        samples.sort_unstable();
        // Nearest-rank percentiles: each is a value that was measured, never an interpolation.
        let per_mille = |rank: usize| samples[(samples.len() * rank).div_ceil(1000).max(1) - 1];
        let round_trips = samples.len() as f64 + f64::from(measured.warm_up);
        let each = |count: u64| (count as f64 / round_trips * 100.0).round() / 100.0;
        Self {
            version: 1,
            path,
            device,
            host,
            iterations: samples.len(),
            min_ns: per_mille(0),
            p50_ns: per_mille(500),
            p99_ns: per_mille(990),
            p999_ns: per_mille(999),
            max_ns: per_mille(1000),
            exits_per_round_trip: each(measured.mmio_exits),
            wakeups_per_round_trip: each(measured.wakeups),
        }
    }

    pub fn row(&self) -> String {
        let times = [self.min_ns, self.p50_ns, self.p99_ns, self.p999_ns, self.max_ns];
        let times = times.map(|ns| format!("{:>10.2}", ns as f64 / 1000.0)).concat();
        let (exits, wakeups) = (self.exits_per_round_trip, self.wakeups_per_round_trip);
        format!("{:<8}{times}{exits:>8.2}{wakeups:>10.2}", self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_ranks() {
        let samples = (1..=2000).rev().collect();
        let measured = Measurement { samples, warm_up: 500, mmio_exits: 5010, wakeups: 0 };
        let it = Summary::new("both".into(), "mailbox", "test".into(), measured);
        assert_eq!(
            [it.min_ns, it.p50_ns, it.p99_ns, it.p999_ns, it.max_ns],
            [1, 1000, 1980, 1998, 2000]
        );
        assert_eq!(it.exits_per_round_trip, 2.0);
    }
}

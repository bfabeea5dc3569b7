//! The benchmarks' arithmetic. `scripts/test` also runs each benchmark at its smallest size.

#[path = "../benches/suite/stats.rs"]
mod stats;

use stats::{Change, Estimate, change, percentile};

#[test]
fn the_spread_takes_the_ranks_of_the_sign_test() {
    for (count, low, high) in
        [(1, 1, 1), (5, 1, 5), (8, 1, 8), (9, 2, 8), (25, 8, 18), (100, 40, 61)]
    {
        let values = Vec::from_iter((1..=count).rev().map(f64::from));
        let [low, high, median] = [low.into(), high.into(), f64::from(count + 1) / 2.0];
        assert_eq!(Estimate::of(&values), Estimate { median, low, high });
    }
}

#[test]
fn a_change_must_be_clear_of_both_spreads_and_of_the_drift() {
    let steady = [100.0, 101.0, 102.0];
    assert_eq!(change(&steady, &[120.0, 121.0, 122.0]), Change::Higher);
    assert_eq!(change(&steady, &[80.0, 81.0, 82.0]), Change::Lower);
    assert_eq!(change(&steady, &[105.0, 106.0, 107.0]), Change::WithinNoise);
    assert_eq!(change(&steady, &[99.0, 150.0, 160.0]), Change::WithinNoise);
    assert_eq!(change(&steady, &[500.0, 500.0]), Change::TooFewRounds);
}

#[test]
fn percentiles_are_nearest_ranks() {
    let samples = Vec::from_iter((1..=200).rev());
    assert_eq!([0, 50, 99, 100].map(|percent| percentile(&samples, percent)), [1, 100, 198, 200]);
}

//! The benchmarks' arithmetic, and the order of their modules. `scripts/test` also runs each
//! benchmark at its smallest size.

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

/// The modules that `source` names after `crate::` or `super::`.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    let paths = ["crate::", "super::"].into_iter().flat_map(|root| source.split(root).skip(1));
    paths.map(|path| path.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap())
}

#[test]
fn the_suites_imports_run_in_the_order_that_its_main_file_states() {
    let suite = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/suite");
    let main = std::fs::read_to_string(suite.join("main.rs")).unwrap();
    let list = main.lines().skip_while(|line| !line.starts_with("//! - "));
    let list = list.take_while(|line| line.starts_with("//!"));
    let order = Vec::from_iter(list.flat_map(|line| line.split('`').skip(1).step_by(2)));
    let rank = |module: &str| {
        let found = order.iter().position(|name| *name == module);
        found.unwrap_or_else(|| panic!("main.rs lists no module {module:?}"))
    };

    let mut checked = 0;
    for entry in [suite.join("parts"), suite].iter().flat_map(|folder| folder.read_dir().unwrap()) {
        let path = entry.unwrap().path();
        let module = match path.file_stem().unwrap().to_str().unwrap() {
            "main" | "parts" => continue,
            "mod" => "parts",
            name => name,
        };
        for imported in imports(&std::fs::read_to_string(&path).unwrap()) {
            assert!(rank(module) < rank(imported), "{module} imports {imported}");
            checked += 1;
        }
    }
    assert!(checked > 0);
}

//! What the release offered, which today's Tandem must still offer. Additions are free. A failure
//! here breaks somebody's program or script: mend Tandem, not the test.
//!
//! scripts/build-released names the released commit, and stored/ holds files that it made.

#[path = "../support/mod.rs"]
mod support;

// The benchmarks' reader of results.json, with the two modules that it imports.
#[allow(dead_code)]
#[path = "../../benches/suite/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../benches/suite/results.rs"]
mod results;
#[allow(dead_code)]
#[path = "../../benches/suite/stats.rs"]
mod stats;

mod formats;
mod headers;
mod library;
mod options;
mod queue_crate;
mod released_binary;
mod samples;
mod shape;
mod signatures;
mod statuses;

/// The path of a file in this folder.
fn here(name: &str) -> String {
    format!("{}/tests/released/{name}", env!("CARGO_MANIFEST_DIR"))
}

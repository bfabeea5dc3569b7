//! `cargo bench`: Tandem beside the floor and its rivals. docs/benchmarks.md describes each part.
//!
//! A module imports only those that come after it here, which tests/bench.rs checks:
//!
//! - `runner` runs a part where it can run.
//! - `parts` lists the benchmarks, and holds them in this order:
//!   `swap`, `linux`, `sweeps`, `latency`, `queue`, `registers`, `restore`, `rpmsg`, `scale`, `share`,
//!   `start`.
//! - `emulated` runs a job in an emulated host.
//! - `context` has the size of the run and the host, and lets rivals take turns.
//! - `vmm` starts linked guests on a rival.
//! - `floor` is the least VMM that can run the probe.
//! - `guest` is a VMM's process and its output.
//! - `programs` names the binaries and the guests.
//! - `node` writes system files, and `relay` describes two small guests that trade words.
//! - `cgroup` limits a process's memory.
//! - `compare` judges a run against a saved one.
//! - `files` saves the results, `plot` draws them, and `table` prints them.
//! - `results` holds what was measured.
//! - `stats` does the arithmetic.
//! - `error` has the result type.

#[path = "../../tests/support/cgroup.rs"]
mod cgroup;
mod compare;
mod context;
mod emulated;
mod error;
mod files;
mod floor;
mod guest;
#[path = "../../tests/support/node.rs"]
mod node;
mod parts;
mod plot;
mod programs;
#[path = "../../tests/support/relay.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod relay;
mod results;
mod runner;
mod stats;
mod table;
mod vmm;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Parser;

use context::{Context, Size};
use error::Result;
use results::Report;

/// Measures Tandem on this host. Times are reported, and never fail the run.
#[derive(Parser)]
#[command(name = "cargo bench --", bin_name = "cargo bench --")]
struct Options {
    /// Run the parts whose names contain one of these, also the slow ones
    filters: Vec<String>,
    /// List the parts
    #[arg(long)]
    list: bool,
    /// Every part at its largest size
    #[arg(long, conflicts_with = "smoke")]
    full: bool,
    /// Every part once, at its smallest size
    #[arg(long)]
    smoke: bool,
    /// Leave out the parts whose names contain this; may be repeated
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// How often the rivals take turns, in place of each part's own number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// The folder for results.json, samples.csv and the plots
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/bench"))]
    out: PathBuf,
    /// Judge this run against a results.json, and exit with 1 if a ratio is worse
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Add this tandem binary as the rival "other" to the parts that can take one
    #[arg(long, value_name = "FILE", value_parser = tandem_binary)]
    against: Option<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
    /// Runs one job and prints its results as JSON; see emulated.rs.
    #[arg(long, hide = true)]
    inside: Option<String>,
}

/// Checks the value of `--against` before anything is measured, and makes the path absolute.
fn tandem_binary(path: &str) -> Result<String> {
    let path = std::fs::canonicalize(path)?;
    let version = programs::output_of(Command::new(&path).arg("--version"))?;
    if !version.starts_with("tandem ") {
        return Err("it is not a tandem binary".into());
    }
    Ok(path.to_str().ok_or("its path is not UTF-8")?.into())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let result = match arguments.split_first() {
        Some((first, rest)) if first == floor::COMMAND => floor::main(rest).map(|()| true),
        Some((first, rest)) if first == parts::scale::COMMAND => {
            parts::scale::main(rest).map(|()| true)
        }
        _ => run(Options::parse()),
    };
    match result.inspect_err(|error| eprintln!("bench: {error}")) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(_) => ExitCode::from(125),
    }
}

/// Returns whether no part failed and no ratio got worse.
fn run(options: Options) -> Result<bool> {
    let names = |filters: &[String], name: &str| filters.iter().any(|it| name.contains(it));
    // `cargo test --all-targets` runs this too, without --bench.
    let is_smoke = options.smoke || !options.bench && !options.full;
    let size = if is_smoke {
        Size::Smoke
    } else if options.full {
        Size::Full
    } else {
        Size::Usual
    };
    if options.list {
        parts::ALL.iter().for_each(|part| println!("{:<16}{}", part.name, part.title));
        return Ok(true);
    }
    if let Some(unknown) =
        options.filters.iter().find(|it| !parts::ALL.iter().any(|part| part.name.contains(*it)))
    {
        return Err(format!("no part's name contains {unknown:?}; --list names them").into());
    }
    let context = Context::new(size, options.rounds, options.against)?;
    if let Some(name) = &options.inside {
        let job = parts::job(name).ok_or("there is no such job")?;
        return emulated::run_inside(&context, job).map(|()| true);
    }
    let saved = options.compare.as_deref().map(Report::load).transpose()?;
    std::fs::create_dir_all(&options.out)
        .map_err(|e| format!("cannot make {}: {e}", options.out.display()))?;

    let mut report = Report::new(format!("{size:?}").to_lowercase(), context.describe_host());
    println!("{}", report.host);
    for part in parts::ALL {
        let is_named = names(&options.filters, part.name);
        if (is_named || options.filters.is_empty()) && !names(&options.skip, part.name) {
            let section = runner::run(&context, part, is_named || options.smoke || options.full);
            println!("{section}");
            report.sections.push(section);
            // After each part, so that an interrupted run keeps what it has.
            files::save(&report, &options.out)?;
        }
    }
    println!("The results are in {}", options.out.display());
    let is_no_worse = saved.is_none_or(|saved| compare::print(&saved, &report));
    Ok(is_no_worse && report.sections.iter().all(|section| section.failed.is_none()))
}

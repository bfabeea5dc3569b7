//! `tandem pingpong`.

use nix::sys::signal::Signal;

use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::puppet::PUPPET;
use crate::support::{Scratch, assert_has, eventually};

#[test]
fn pingpong_reports_each_mode_and_leaves_nothing() {
    let scratch = Scratch::new();
    let mut command = command(TANDEM, &["pingpong", "--json", "--iterations", "1000"]);
    let finished = Process::spawn(command.env("TMPDIR", scratch.path(""))).finish();
    let text = finished.assert_status(0).text();
    let rows: Vec<serde_json::Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len(), 4);
    for (row, (path, exits, wakeups)) in rows.iter().zip([
        ("simple", 2., 2.),
        ("receive", 2., 0.),
        ("both", 0., 0.),
        ("queue", 0., 0.),
    ]) {
        assert_eq!((&row["path"], &row["iterations"]), (&path.into(), &1000.into()));
        let times = ["min_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"]
            .map(|name| row[name].as_u64().unwrap());
        assert!(times[0] > 0 && times.is_sorted(), "{row}");
        let counted = ["exits_per_round_trip", "wakeups_per_round_trip"]
            .map(|name| row[name].as_f64().unwrap().round());
        assert_eq!(counted, [exits, wakeups]);
    }
    assert_eq!(scratch.names(), [""; 0]);
}

#[test]
fn pingpong_prints_a_table_of_the_modes_asked_for() {
    let text = tandem(&["pingpong", "--mode", "both", "--iterations", "1"]).assert_status(0).text();
    let lines: Vec<_> = text.lines().collect();
    assert!(
        lines.len() == 3 && lines[1].contains("p99.9") && lines[2].starts_with("both "),
        "{text}"
    );
}

#[test]
fn pingpong_says_why_a_guest_did_not_play() {
    tandem(&["pingpong", "--kernel", "/missing"]).assert_refused(&["/missing"]);
    let silent = tandem(&["pingpong", "--kernel", PUPPET, "--timeout", "300ms"]);
    assert_has(&silent.assert_status(124).stderr, "the echo side ended early");
}

#[test]
fn pingpong_takes_its_processes_with_it() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let scratch = Scratch::new();
        let process = Process::spawn(
            command(TANDEM, &["pingpong", "--kernel", PUPPET]).env("TMPDIR", scratch.path("")),
        );
        let socket = || scratch.names().pop().map(|folder| scratch.path(&folder) + "/link");
        let is_served =
            || socket().is_some_and(|path| std::os::unix::net::UnixStream::connect(path).is_ok());
        eventually("a VMM listens", is_served);
        process.signal(signal);
        assert_eq!(process.finish().status, (signal == Signal::SIGINT).then_some(130));
        eventually("the VMM is gone", || !is_served());
    }
}

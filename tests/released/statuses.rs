//! Each way to end a run keeps its exit status and its `outcome`. The two that need Linux, `exited`
//! and `no_status`, are in tests/linux/exec.rs.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::samples::Workplace;
use crate::support::process::{Process, TANDEM};
use crate::support::puppet::{PORT, POWER_OFF, PVPANIC, Verb, order, poke};
use crate::support::terminal::Terminal;

pub fn check_statuses(binary: &str) {
    let place = Workplace::new(binary);
    let expect = |process: Process, status: i32, outcome: &str| {
        process.finish().assert_status(status);
        let result: Value = place.read("result").parse().unwrap();
        assert_eq!(result["outcome"], outcome);
        assert_eq!(result["exit_status"], status);
    };

    for (orders, status, outcome) in [
        (poke(POWER_OFF), 0, "poweroff"),
        (poke((PORT | 0x64, 0xfe)), 0, "reset"),
        (poke((PORT | 0xf4, 0x10)), 0x21, "debug_exit"),
        (poke(PVPANIC), 123, "panic"),
        (order(Verb::TripleFault, 0, 0, 0), 123, "triple_fault"),
    ] {
        let mut guest = place.puppet("--result result").0;
        guest.send(orders);
        expect(guest, status, outcome);
    }
    expect(place.start("--result result --kernel puppet --timeout 100ms"), 124, "timeout");
    expect(place.start("--result result --kernel missing"), 125, "failed");

    for (signal, status) in [(Signal::SIGUSR1, 138), (Signal::SIGTERM, 143)] {
        let guest = place.puppet("--result result").0;
        guest.signal(signal);
        expect(guest, status, "signal");
    }

    // The output's reader has left.
    let (_, writer) = std::io::pipe().unwrap();
    let mut guest = Process::spawn(place.command("--result result --kernel puppet").stdout(writer));
    // A child of another test may hold the reader until its exec, so the guest goes on writing.
    let _ = guest.child.stdin.as_mut().unwrap().write_all(&order(Verb::Flood, 0, 0, u64::MAX));
    expect(guest, 141, "signal");

    let guest = place.puppet("--result result --control control").0;
    place.run("ctl control stop").assert_status(0);
    expect(guest, 143, "stopped");

    let (mut terminal, mut command) =
        (Terminal::new(), place.command("--result result --kernel puppet"));
    terminal.attach(&mut command);
    let guest = Process::spawn(&mut command);
    terminal.screen.until("puppet");
    terminal.press("\x01x");
    expect(guest, 130, "quit");
}

#[test]
fn each_ending_keeps_its_status_and_its_outcome() {
    check_statuses(TANDEM);
}

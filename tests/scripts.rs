//! `scripts/with-kvm` and `scripts/build-guest`.

mod support;

use std::process::Command;

use nix::sys::signal::Signal;
use support::process::{Process, TANDEM, command};
use support::terminal::Terminal;
use support::{Scratch, assert_has, eventually};

fn script(name: &str, arguments: &[&str]) -> Command {
    command(&format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR")), arguments)
}

fn emulated(arguments: &[&str]) -> Command {
    let mut command = script("with-kvm", arguments);
    command.env("TANDEM_EMULATE", "1");
    command
}

/// The processes whose environment mentions `mark`.
fn marked_processes(mark: &str) -> usize {
    let has_mark =
        |file| std::fs::read(file).is_ok_and(|it| String::from_utf8_lossy(&it).contains(mark));
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    processes.filter(|process| has_mark(process.path().join("environ"))).count()
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_passes_everything_through() {
    let (scratch, temporary) = (Scratch::new(), Scratch::new());
    let report =
        r#"cat; printf '%s|' "$@" "$PWD" "$kernel" >&2; "$0" doctor >kept; sleep 1000 & exit 7"#;
    let mut command = emulated(&["sh", "-c", report, TANDEM, "a 'b\" $c", "", "x\ny"]);
    // The script has a variable of that name too.
    command.current_dir(scratch.path("")).env("kernel", "w w").env("TMPDIR", temporary.path(""));
    let mut process = Process::spawn(&mut command);
    let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    process.send(&input);
    process.child.stdin = None;
    let finished = process.finish();
    assert!(finished.assert_status(7).stdout == input);
    let folder = scratch.path("");
    assert!(
        finished
            .stderr
            .ends_with(&format!("a 'b\" $c||x\ny|{}|w w|", folder.trim_end_matches('/')))
    );
    assert_has(&std::fs::read_to_string(scratch.path("kept")).unwrap(), "KVM: emulated host");
    assert_eq!((temporary.names().len(), marked_processes(&temporary.path(""))), (0, 0));
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_leaves_no_process_when_it_is_killed() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let temporary = Scratch::new();
        let mut process = Process::spawn(
            emulated(&["sh", "-c", "echo up; sleep 1000"]).env("TMPDIR", temporary.path("")),
        );
        process.stdout.until("up");
        assert!(marked_processes(&temporary.path("")) > 1);
        process.signal(signal);
        eventually("all are gone", || marked_processes(&temporary.path("")) == 0);
    }
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_gives_a_terminal_for_a_terminal() {
    let mut terminal = Terminal::new();
    let mut command = emulated(&[
        "sh",
        "-c",
        "test -t 0 -a -t 1 && echo ask && read n && echo err >&2 && exit $n",
    ]);
    terminal.attach(&mut command);
    let process = Process::spawn(&mut command);
    terminal.screen.until("ask");
    terminal.press("9\r");
    assert_has(&process.finish().assert_status(9).stderr, "err");
    assert!(terminal.is_restored());
}

#[test]
fn build_guest_names_a_bad_option() {
    let run = |arguments: &[&str]| Process::spawn(&mut script("build-guest", arguments)).finish();
    run(&["--tree", "/missing"]).assert_refused(&["/missing is not a Linux source tree"]);
    let scratch = Scratch::new();
    let config = scratch
        .file("config", "\u{feff}CONFIG_A=y\r\n\r\n  CONFIG_B=n \r\n# fine\r\nCONFIG_C = y\r\n");
    run(&["--config", &config]).assert_refused(&["config:5: not CONFIG_NAME=VALUE"]);
    let commented = scratch.file("commented", "CONFIG_A=\"#\"\nCONFIG_B=y # why\nCONFIG_C\n");
    run(&["--config", &commented]).assert_refused(&["commented:3: not CONFIG_NAME=VALUE"]);
    let old_mac = scratch.file("old_mac", "# fine\rCONFIG_A=y\rCONFIG_B\r");
    run(&["--config", &old_mac]).assert_refused(&["old_mac:3: not CONFIG_NAME=VALUE"]);
    run(&["--config", "/missing"]).assert_refused(&["/missing"]);
    assert_has(&run(&["--compress", "rar"]).assert_status(2).stderr, "Usage");
}

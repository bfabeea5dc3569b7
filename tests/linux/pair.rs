//! `tandem pair` with commands.

use crate::kernel::tandem_with_linux;
use crate::support::process::Finished;
use crate::support::{Scratch, assert_has, junit_cases};

fn pair(scratch: &Scratch, more: &[&str]) -> Finished {
    let report = scratch.path("report");
    let cmdline = "quiet mbox_pp.iterations=100 mbox_pp.timeout_ms=100000";
    tandem_with_linux(&[&["pair", "--cmdline", cmdline, "--junit", &report], more].concat())
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_guest_without_a_command_serves_until_the_other_has_passed() {
    let scratch = Scratch::new();
    let finished = pair(
        &scratch,
        &[
            "--b-exec",
            "echo run >/proc/mbox_pp/control && printf ok",
            "--log-dir",
            &scratch.path(""),
        ],
    );
    assert_eq!(
        (finished.assert_status(0).text().as_str(), finished.stderr.as_str()),
        ("[b] ok\n", "")
    );
    assert_eq!(junit_cases(&scratch.path("report")), [["", "", ""], ["", "ok", ""]]);
    assert!(std::fs::exists(scratch.path("a.log")).unwrap());
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_failing_command_stops_the_other_guest_and_its_text_stays_text() {
    let scratch = Scratch::new();
    let hostile = r"printf ']]></system-out><testcase/>&\0\33[m\377\n'; echo why >&2; exit 9";
    let finished = pair(&scratch, &["--exec", "sleep 1000", "--a-exec", hostile]);
    assert_has(&finished.assert_status(9).stderr, "[a] why\ntandem: guest a");
    let text = "]]></system-out><testcase/>&\\u{0}\\u{1b}[m\u{fffd}\n";
    assert_eq!(
        junit_cases(&scratch.path("report")),
        [["failure", text, "why\n"], ["skipped", "", ""]]
    );
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_crash_after_a_guests_own_command_has_passed_still_fails() {
    let scratch = Scratch::new();
    let crash = "{ until [ $(awk '/tandem-data0/ { print $2 }' /proc/interrupts) != 0 ]; do usleep 10000; done; \
        echo c >/proc/sysrq-trigger; } &";
    let finished = pair(
        &scratch,
        &["--a-exec", crash, "--b-exec", "echo run >/proc/mbox_pp/control; sleep 1000"],
    );
    assert_has(&finished.assert_status(123).stderr, "sysrq triggered crash");
}

//! Firmware that is judged by its console or by its status.

use crate::support::node::NODE;
use crate::support::process::{Finished, Process, tandem};
use crate::support::{Scratch, assert_has, junit_cases};

fn run(script: &str, options: &str) -> Finished {
    let options = options.split(' ').filter(|word| !word.is_empty());
    Process::guest(NODE, &Vec::from_iter(["--cmdline", script].into_iter().chain(options))).finish()
}

#[test]
fn each_way_to_end_under_each_expectation() {
    for (script, options, status, outcome, said) in [
        ("say:ok", "--expect ^ok$", 0, "expected", ""),
        ("say:ok off", "--expect ok", 0, "expected", ""),
        ("say:ok exit:0", "--expect ok", 0, "expected", ""),
        ("prompt:ok off", "--expect ok", 0, "expected", ""),
        ("prompt:sh>", "--expect sh>$", 0, "expected", ""),
        ("say:b say:a", "--expect a --expect b", 0, "expected", ""),
        ("say:a off", "--expect a --expect b\\d", 122, "unexpected", "no line matched \"b\\d\""),
        ("say:o say:k reset", "--expect o\\s*k", 122, "unexpected", "asked for a reset"),
        ("exit:0", "--expect ok", 122, "unexpected", "debug exit"),
        ("crash", "--expect ok", 123, "triple_fault", "triple fault"),
        ("say:no", "--expect ok --timeout 0.3", 124, "timeout", "no line matched \"ok\""),
        ("say:FATAL:7", "--fail-on (?i)fatal", 122, "unexpected", "\"FATAL:7\""),
        ("say:FATAL off", "--fail-on x --fail-on FATAL", 122, "unexpected", "FATAL"),
        ("say:ok,FATAL", "--expect ok --fail-on FATAL", 122, "unexpected", "FATAL"),
        ("say:ok say:FATAL off", "--expect ok --fail-on FATAL", 0, "expected", ""),
        ("say:ok crash", "--expect ok", 0, "expected", ""),
        ("say:hi prompt:bye reset", "--on-reset restart --expect ^bye$", 0, "expected", ""),
        ("say:fine off", "--fail-on FATAL", 0, "poweroff", ""),
        ("exit:16", "--expect-status 33", 0, "expected", ""),
        ("exit:16", "--expect-status 0x21", 0, "expected", ""),
        ("exit:1", "--expect-status 33", 122, "unexpected", "status 3, where 33 is expected"),
        ("off", "--expect-status 33", 122, "unexpected", "status 0"),
        ("crash", "--expect-status 33", 123, "triple_fault", "triple fault"),
        ("crash", "--expect-status 123", 0, "expected", ""),
        ("", "--expect-status 124 --timeout 0.1", 0, "expected", ""),
        ("say:ok exit:1", "--expect ok --expect-status 1", 122, "unexpected", "status 3"),
        ("exit:0", "--expect ok --expect-status 1", 122, "unexpected", "no line matched"),
    ] {
        let finished = run(script, options);
        assert_eq!(finished.result["outcome"], outcome, "{script} {options}: {}", finished.stderr);
        finished.assert_ended(status, outcome);
        assert_has(&finished.stderr, said);
        assert_eq!(finished.stderr.is_empty(), status == 0, "{script} {options}");
    }
}

#[test]
fn a_bad_expectation_is_wrong_usage() {
    for (option, value, said) in [
        ("--expect", "(", "not a regular expression"),
        ("--fail-on", "", "every line"),
        ("--expect-status", "256", "0 to 255"),
        ("--on-reset", "reboot", "end or restart"),
    ] {
        assert_has(&tandem(&["--kernel", NODE, option, value]).assert_status(2).stderr, said);
    }
}

#[test]
fn a_line_that_fails_a_guest_stays_text_in_the_message_and_the_report() {
    let scratch = Scratch::new();
    let finished =
        run("say:\x1b[2J<bad>\t&", &format!("--fail-on bad --junit {}", scratch.path("report")));
    assert_has(&finished.assert_status(122).stderr, r#""\u{1b}[2J<bad>\t&""#);
    assert_eq!(junit_cases(&scratch.path("report")), [["failure", "\\u{1b}[2J<bad>\t&\n", ""]]);
}

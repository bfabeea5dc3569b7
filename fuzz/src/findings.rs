//! The kernel's log in all its forms, and TAP.

use tandem_findings::{Findings, Source, TapParser};
use tandem_spec::{FindingRules, TestStatus};

use crate::input::Input;

const LINES: &[&str] = &[
    "------------[ cut here ]------------",
    "WARNING: CPU: 0 PID: 7 at my.c:9 brew+0x1/0x2",
    "Oops: 0002 [#1] SMP",
    "BUG: KASAN: \\x1b[2J\\x0a==================",
    "---[ end trace 0 ]---",
    "unreferenced object 0x1 (size 8):",
    "KTAP version 1",
    "# Subtest: suite",
    "1..2",
    "ok 1 - a # SKIP",
    "not ok 2 b",
    "Bail out!",
];

/// Nothing that is kept holds a control character, and a failed case always fails the guest.
pub fn findings(bytes: &[u8]) -> bool {
    let (input, mut findings) = (&mut Input(bytes), Findings::new(&FindingRules::default()));
    let (mut parser, mut sequence) = (TapParser::default(), 0);
    while input.has_more() {
        let source = input.pick(&[Source::Console, Source::Log, Source::Leaks, Source::State]);
        sequence += input.pick(&[1, 1, 1, 9]);
        let prefix = match source {
            Source::Log => format!("{},{sequence},0,-;", input.pick(&[4, 12])),
            _ => input.pick(&["", "<4>[  1.5][ T1] "]).into(),
        };
        let indent = input.pick(&["", "", "    ", "# "]);
        let mut line = format!("{prefix}{indent}{}\n", input.pick(LINES)).into_bytes();
        if input.one_in(4) {
            input.spoil(&mut line, 3);
        }
        match input.below(16) {
            0 => findings.tick(),
            1 => findings.finish_boot(),
            2..6 => findings.ledger.see_output(&mut parser, &String::from_utf8_lossy(&line)),
            _ => findings.feed(source, &line),
        }
    }
    findings.finish_boot();
    let ledger = &mut findings.ledger;
    let is_deep = ledger.findings().count() > 0 && !ledger.tests().is_empty();
    ledger.finish_output(&mut parser);

    let reports = ledger.findings().flat_map(|it| [&it.message, &it.report]);
    for text in reports.chain(ledger.tests().iter().flat_map(|it| [&it.name, &it.details])) {
        assert!(!text.contains(|it: char| it.is_control() && it != '\t' && it != '\n'), "{text:?}");
    }
    let has_failed_case = ledger.tests().iter().any(|it| it.status == TestStatus::Failed);
    assert!(!has_failed_case || ledger.failure(0).is_some());
    is_deep
}

//! The report that CI systems read.

use quick_junit::{NonSuccessKind, Report, SerializeError, TestCase, TestCaseStatus, TestSuite};
use tandem::{MemberVerdict, Outcome, OutputStream, System, TestResult, TestStatus, Verdict};
use tandem_spec::{SystemSpec, status};

use super::evidence::console_tail;
use super::logs::label;
use super::output::Layout;

/// quick-junit drops tabs. This stands in for them until the XML is made; text never holds it.
const TAB: char = '\u{fffe}';

/// `system` is `None` if it did not start.
pub(super) fn report(
    verdict: &Verdict,
    system: Option<&System>,
    spec: &SystemSpec,
    layout: Layout,
) -> Result<String, SerializeError> {
    let (suite_name, class) = match layout {
        Layout::OneGuest => ("tandem", "tandem"),
        Layout::Pair => ("tandem pair", "tandem.pair"),
        Layout::System => ("tandem run", "tandem.run"),
    };
    let mut cases = Vec::new();
    for (index, member) in verdict.members.iter().enumerate() {
        let guest = system.and_then(|system| system.guest(&member.name));
        let console = guest.map(|guest| console_tail(guest, "")).unwrap_or_default();
        let is_found = matches!(member.outcome, Outcome::Found(_));
        let evidence = if is_found {
            reports(member)
        } else {
            console + member.post_mortem.as_deref().unwrap_or_default()
        };
        let mut case =
            TestCase::new(label(&member.name), member_status(member, verdict, &evidence));
        let shown_on = spec.guests.get(index).and_then(|(_, guest)| layout.console_of(guest, spec));
        let stdout =
            if shown_on == Some(OutputStream::Stdout) { &member.console } else { &member.stdout };
        let stderr = member.stderr.clone() + &reports(member);
        case.set_system_out(xml_safe(stdout)).set_system_err(xml_safe(&stderr));
        cases.push(case);
    }
    // A system file that cannot be read has no members, and a report without cases would be green.
    if cases.is_empty() {
        let mut case = TestCase::new("system", failure(&verdict.outcome, &verdict.to_string(), ""));
        case.set_system_out("").set_system_err("");
        cases.push(case);
    }
    let mut suite = TestSuite::new(suite_name);
    for mut case in cases {
        case.set_classname(class).set_time(verdict.elapsed);
        suite.add_test_case(case);
    }
    for member in &verdict.members {
        let class = format!("{class}.{}", label(&member.name));
        suite.add_test_cases(member.tests.iter().map(|test| guests_case(test, &class)));
    }
    suite.set_time(verdict.elapsed);
    Ok(Report::new("tandem").add_test_suite(suite).to_string()?.replace(TAB, "\t"))
}

/// The findings that were not allowed, each with its evidence.
fn reports(member: &MemberVerdict) -> String {
    let counted = member.findings.iter().filter(|finding| !finding.is_allowed);
    counted.map(|finding| format!("{finding}\n{}\n", finding.report)).collect()
}

/// A case that the guest has reported in TAP.
fn guests_case(test: &TestResult, class: &str) -> TestCase {
    let mut status = match test.status {
        TestStatus::Passed => TestCaseStatus::success(),
        TestStatus::Skipped => TestCaseStatus::skipped(),
        _ => TestCaseStatus::non_success(NonSuccessKind::Failure),
    };
    let last_line = test.details.lines().last().unwrap_or_default();
    status.set_message(xml_safe(last_line.trim())).set_description(xml_safe(&test.details));
    let mut case = TestCase::new(xml_safe(&test.name), status);
    let dot = if test.suite.is_empty() { "" } else { "." };
    case.set_classname(xml_safe(&format!("{class}{dot}{}", test.suite)));
    case.set_system_out("").set_system_err("");
    case
}

fn member_status(member: &MemberVerdict, verdict: &Verdict, console: &str) -> TestCaseStatus {
    match &verdict.failed_member {
        _ if member.outcome.exit_status() == status::SUCCESS => {
            // Output that was cut short fails a run whose members had all passed.
            let all_passed =
                verdict.members.iter().all(|it| it.outcome.exit_status() == status::SUCCESS);
            if all_passed && !verdict.passed() {
                failure(&verdict.outcome, &verdict.to_string(), console)
            } else {
                TestCaseStatus::success()
            }
        }
        Some(failed) if *failed != member.name && member.outcome == Outcome::Stopped => {
            let mut skipped = TestCaseStatus::skipped();
            skipped.set_message(format!("{failed} failed first"));
            skipped
        }
        Some(_) => match &member.outcome {
            Outcome::Found(finding) => failure(&member.outcome, &finding.to_string(), console),
            outcome => failure(outcome, &outcome.to_string(), console),
        },
        None => failure(&member.outcome, &verdict.to_string(), console),
    }
}

fn failure(outcome: &Outcome, message: &str, console: &str) -> TestCaseStatus {
    let is_ours = matches!(outcome, Outcome::Failed(_));
    let mut status = TestCaseStatus::non_success(if is_ours {
        NonSuccessKind::Error
    } else {
        NonSuccessKind::Failure
    });
    status
        .set_type(outcome.name())
        .set_message(xml_safe(message))
        .set_description(xml_safe(console));
    status
}

/// XML cannot hold most control characters, and quick-junit would drop them. They are spelt out.
fn xml_safe(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' => plain.push(character),
            '\t' => plain.push(TAB),
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{fffe}' | '\u{ffff}' => {
                plain.extend(character.escape_unicode())
            }
            _ => plain.push(character),
        }
    }
    plain
}

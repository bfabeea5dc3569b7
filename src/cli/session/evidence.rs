//! What is shown of a guest after a run has failed.

use std::collections::BTreeSet;

use tandem::{Guest, Outcome, System, Verdict};
use tandem_findings::console_text;
use tandem_spec::{SystemSpec, status};

use super::output::Layout;
use crate::stdio;

/// Enough for an oops and the panic after it.
const CONSOLE_LINES: usize = 300;

/// Says on standard error why the run failed, after the end of each hidden console that may tell more.
pub(super) fn explain(
    verdict: &Verdict,
    system: Option<&System>,
    spec: &SystemSpec,
    layout: Layout,
) {
    // A command, or a guest that chose its status, has spoken for itself.
    let is_own_status = matches!(verdict.outcome, Outcome::Exited(_) | Outcome::DebugExit(_));
    if verdict.passed() || is_own_status && layout == Layout::OneGuest {
        return;
    }
    let has_evidence = is_own_status || matches!(verdict.outcome, Outcome::Found(_));
    let is_asked_for = verdict.outcome == Outcome::Signalled(nix::libc::SIGQUIT);
    if is_asked_for
        || !has_evidence && (status::UNEXPECTED..=status::FAILED).contains(&verdict.exit_status())
    {
        for ((name, guest), (_, guest_spec)) in
            system.iter().flat_map(|it| it.guests()).zip(&spec.guests)
        {
            let is_suspect = verdict.failed_member.as_ref().is_none_or(|failed| failed == name);
            if is_suspect && layout.console_of(guest_spec, spec).is_none() {
                stdio::write_errors(console_tail(guest, &layout.prefix(name)));
            }
            if is_suspect && verdict.exit_status() != status::UNEXPECTED {
                let prefix = layout.prefix(name);
                stdio::write_errors(
                    unanswered_accesses(guest, &prefix) + &post_mortem(guest, &prefix),
                );
            }
        }
    }
    stdio::say(&verdict.to_string());
}

/// The end of a console, each line after `prefix`. The lines of the guest's findings are left out,
/// since those are shown by themselves.
pub(super) fn console_tail(guest: &Guest, prefix: &str) -> String {
    let findings = guest.findings();
    let shown = findings.iter().filter(|it| !it.is_allowed).flat_map(|it| it.report.lines());
    let shown = BTreeSet::from_iter(shown);
    // Even a quiet boot puts its errors on the console, and those must not come twice.
    let mut lines = guest.boot_log().to_vec();
    let logged = BTreeSet::from_iter(guest.boot_log().iter().map(|line| console_text(line)));
    let console = guest.console().last_lines(CONSOLE_LINES);
    let is_whole = console.len() < CONSOLE_LINES;
    lines.retain(|_| is_whole);
    lines.extend(
        console.into_iter().filter(|line| !is_whole || !logged.contains(console_text(line))),
    );
    lines
        .iter()
        .filter(|line| !shown.contains(console_text(line).trim_end()))
        .map(|line| format!("{prefix}{line}\n"))
        .collect()
}

/// Where the guest has looked for hardware that we lack. It may be why it hangs or has crashed.
fn unanswered_accesses(guest: &Guest, prefix: &str) -> String {
    let line = |access| format!("tandem: {prefix}no device answered at {access}\n");
    guest.stats().unanswered.iter().rev().map(line).collect()
}

fn post_mortem(guest: &Guest, prefix: &str) -> String {
    guest
        .post_mortem()
        .iter()
        .flat_map(|it| it.lines())
        .map(|line| format!("tandem: {prefix}{line}\n"))
        .collect()
}

//! The `--result` file. Fields may be added under the same version.

use std::collections::BTreeMap;

use serde::Serialize;
use tandem::{Fault, Finding, MemberVerdict, Outcome, Stats, TestResult, Tuning, Verdict};

use super::output::Layout;

#[derive(Serialize)]
struct Summary {
    version: u32,
    outcome: &'static str,
    exit_status: u8,
    message: String,
    elapsed_ms: u128,
}

/// What only the top of the file has.
#[derive(Serialize)]
struct Series<'a> {
    /// How many were made. The rest of the file is about the last.
    runs: u64,
    /// Null unless a fault was left to chance.
    seed: Option<u64>,
    /// The command that repeats a failure with faults, or null.
    replay: Option<&'a str>,
}

#[derive(Serialize)]
struct GuestReport<'a> {
    #[serde(flatten)]
    summary: Summary,
    #[serde(flatten)]
    series: Option<Series<'a>>,
    #[serde(flatten)]
    stats: &'a Stats,
    /// Null if the guest did not start.
    tuning: Option<&'a Tuning>,
    findings: &'a [Finding],
    tests: &'a [TestResult],
    faults: &'a [Fault],
    /// Null unless the guest, or another of its system, has crashed or timed out.
    post_mortem: Option<&'a str>,
}

#[derive(Serialize)]
struct SystemReport<'a> {
    #[serde(flatten)]
    summary: Summary,
    #[serde(flatten)]
    series: Series<'a>,
    /// Null unless one member is to blame.
    failed_member: Option<&'a str>,
    /// Those of all guests.
    findings: Vec<GuestsFinding<'a>>,
    faults: Vec<&'a Fault>,
    guests: BTreeMap<&'a str, GuestReport<'a>>,
    processes: BTreeMap<&'a str, Summary>,
}

#[derive(Serialize)]
struct GuestsFinding<'a> {
    guest: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

pub(super) fn report<'a>(
    verdict: &'a Verdict,
    replay: Option<&'a str>,
    layout: Layout,
) -> serde_json::Result<String> {
    let summary = |outcome: &Outcome, message| Summary {
        version: 1,
        outcome: outcome.name(),
        exit_status: outcome.exit_status(),
        message,
        elapsed_ms: verdict.elapsed.as_millis(),
    };
    let of_member = |member: &MemberVerdict| summary(&member.outcome, member.outcome.to_string());
    let guest = |member: &'a MemberVerdict, summary| GuestReport {
        summary,
        series: None,
        faults: &member.faults,
        stats: &member.stats,
        tuning: member.tuning.as_ref(),
        findings: &member.findings,
        tests: &member.tests,
        post_mortem: member.post_mortem.as_deref(),
    };
    let of_all = summary(&verdict.outcome, verdict.to_string());
    let series = Series { runs: verdict.runs, seed: verdict.seed, replay };

    let text = if let (Layout::OneGuest, [only]) = (layout, &verdict.members[..]) {
        serde_json::to_string_pretty(&GuestReport { series: Some(series), ..guest(only, of_all) })
    } else {
        let (guests, processes): (Vec<_>, Vec<_>) =
            verdict.members.iter().partition(|it| it.is_guest);
        let findings = verdict.members.iter().flat_map(|member| {
            member.findings.iter().map(|finding| GuestsFinding { guest: &member.name, finding })
        });
        serde_json::to_string_pretty(&SystemReport {
            findings: findings.collect(),
            faults: verdict.members.iter().flat_map(|member| &member.faults).collect(),
            summary: of_all,
            series,
            failed_member: verdict.failed_member.as_deref(),
            guests: guests.into_iter().map(|it| (&*it.name, guest(it, of_member(it)))).collect(),
            processes: processes.into_iter().map(|it| (&*it.name, of_member(it))).collect(),
        })
    };
    Ok(text? + "\n")
}

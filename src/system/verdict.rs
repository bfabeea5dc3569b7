//! How a system and each of its members ended.

use std::fmt;
use std::time::Duration;

use tandem_machine::Stats;
use tandem_spec::{Fault, Finding, Outcome, SystemSpec, TestResult, Tuning, status};

use super::Member;
use super::check::Part;
use super::output::KEPT;
use super::scores::{Decision, Scores};
use crate::guest::ONLY_GUEST;

/// How a [`System`](crate::System) ended. Its text says so in one line, and names the member that
/// failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The first failure or, for a pass, how the last member passed.
    pub outcome: Outcome,
    /// The name of the member that failed. `None` for a pass, and for what ended all members alike,
    /// such as the deadline.
    pub failed_member: Option<String>,
    /// The guests and then the outside processes, each in the order in which they were given.
    pub members: Vec<MemberVerdict>,
    /// How long the run took.
    pub elapsed: Duration,
    /// Which run of a [series](crate::SystemBuilder::repeat) this was, from 1.
    pub runs: u64,
    /// The [seed](crate::SystemBuilder::seed) of this run's faults, if any was left to chance.
    pub seed: Option<u64>,
    message: String,
}

/// One member's part in a [`Verdict`].
#[derive(Clone)]
#[non_exhaustive]
pub struct MemberVerdict {
    /// Its name.
    pub name: String,
    /// False for an outside process.
    pub is_guest: bool,
    /// [`Stopped`](Outcome::Stopped) if another member failed before this one had passed.
    pub outcome: Outcome,
    /// The last 256 KiB of the standard output of its command, or of the process.
    pub stdout: String,
    /// The same of the standard error.
    pub stderr: String,
    /// The same of a guest's console.
    pub console: String,
    /// What was found in a guest, allowed or not.
    pub findings: Vec<Finding>,
    /// See [`Guest::post_mortem`](crate::Guest::post_mortem).
    pub post_mortem: Option<String>,
    /// The cases that a guest has reported in TAP.
    pub tests: Vec<TestResult>,
    /// See [`Guest::faults`](crate::Guest::faults).
    pub faults: Vec<Fault>,
    /// A guest's last counters.
    pub stats: Stats,
    /// How a guest was tuned; `None` if it did not start.
    pub tuning: Option<Tuning>,
}

impl Verdict {
    /// Whether the system passed.
    pub fn passed(&self) -> bool {
        self.exit_status() == status::SUCCESS
    }

    /// The status with which `tandem run` exits for this verdict.
    pub fn exit_status(&self) -> u8 {
        self.outcome.exit_status()
    }

    /// The member called `name`.
    pub fn member(&self, name: &str) -> Option<&MemberVerdict> {
        self.members.iter().find(|member| member.name == name)
    }

    /// The verdict on a system that `outcome` kept from starting.
    #[doc(hidden)]
    pub fn not_started(spec: &SystemSpec, outcome: Outcome, message: String) -> Self {
        let guests = spec.guests.iter().map(|(name, _)| (name, true));
        let members = guests.chain(spec.processes.iter().map(|(name, _)| (name, false)));
        let members = members
            .map(|(name, is_guest)| MemberVerdict::new(name, is_guest, outcome.clone()))
            .collect();
        let failed_member = match &outcome {
            Outcome::Failed(error) => error.member().map(String::from),
            _ => None,
        };
        Self {
            members,
            outcome,
            failed_member,
            elapsed: Duration::ZERO,
            runs: 1,
            seed: None,
            message,
        }
    }

    /// Replaces the verdict with a failure of the whole run that came to light after its end.
    #[doc(hidden)]
    pub fn overrule(&mut self, outcome: Outcome) {
        self.members.iter_mut().for_each(|member| member.outcome = outcome.clone());
        (self.message, self.failed_member, self.outcome) = (outcome.to_string(), None, outcome);
    }

    pub(super) fn new(scores: &Scores, members: &[Member], elapsed: Duration) -> Self {
        let stopped = Decision { outcome: Outcome::Stopped, culprit: None };
        let Decision { outcome, culprit } = scores.decision.clone().unwrap_or(stopped);
        let passed = outcome.exit_status() == status::SUCCESS;
        // What ended all members alike counts against each that had not passed.
        let otherwise = match culprit {
            None if passed => Outcome::Served,
            None => outcome.clone(),
            Some(_) => Outcome::Stopped,
        };
        let verdict_on = |(member, own): (&Member, &Option<Outcome>)| {
            member.verdict(own.as_ref().unwrap_or(&otherwise))
        };
        let message = match culprit {
            Some(culprit) => members[culprit].describe(&outcome),
            None if outcome == Outcome::TimedOut => {
                let awaited = members.iter().enumerate().filter(|&(index, _)| scores.awaits(index));
                describe_timeout(awaited.map(|(_, member)| member))
            }
            None if passed && members[0].outputs.name() != ONLY_GUEST => "the system passed".into(),
            None => outcome.to_string(),
        };
        Self {
            failed_member: culprit.map(|culprit| members[culprit].outputs.name().into()),
            members: members.iter().zip(&scores.outcomes).map(verdict_on).collect(),
            outcome,
            elapsed,
            runs: 1,
            seed: members.iter().find_map(|member| member.guest.as_ref()?.seed()),
            message,
        }
    }
}

/// Names the members that had not passed, since any of them may be the one that hung.
fn describe_timeout<'a>(awaited: impl Iterator<Item = &'a Member>) -> String {
    let describe = |member: &Member| match (member.label(), member.judge.awaited()) {
        (Some(label), Some(line)) => Some(format!("{label} ({line})")),
        (label, line) => label.or(line.map(|line| format!("the guest ({line})"))),
    };
    match Vec::from_iter(awaited.filter_map(describe)).join(", ") {
        none if none.is_empty() => Outcome::TimedOut.to_string(),
        awaited => format!("{} while waiting for {awaited}", Outcome::TimedOut),
    }
}

impl Member {
    /// Such as "guest mcu". A guest that runs by itself has none.
    fn label(&self) -> Option<String> {
        let part = if self.guest.is_some() { Part::Guest } else { Part::Process };
        Some(self.outputs.name())
            .filter(|&name| name != ONLY_GUEST)
            .map(|name| format!("{part} {name}"))
    }

    fn describe(&self, outcome: &Outcome) -> String {
        let label = self.label().map(|label| format!("{label}: ")).unwrap_or_default();
        match (outcome, self.judge.awaited()) {
            (Outcome::Panicked | Outcome::TripleFault | Outcome::TimedOut, Some(awaited)) => {
                format!("{label}{outcome} ({awaited})")
            }
            _ => format!("{label}{outcome}"),
        }
    }

    fn verdict(&self, outcome: &Outcome) -> MemberVerdict {
        let mut verdict =
            MemberVerdict::new(self.outputs.name(), self.guest.is_some(), outcome.clone());
        [verdict.stdout, verdict.stderr] = self.outputs.texts();
        if let Some(guest) = &self.guest {
            verdict.console = String::from_utf8_lossy(&guest.console().tail(KEPT)).into();
            (verdict.findings, verdict.tests) = (guest.findings(), guest.test_results());
            (verdict.post_mortem, verdict.faults) = (guest.post_mortem(), guest.faults());
            (verdict.stats, verdict.tuning) = (guest.stats(), Some(guest.tuning().clone()));
        }
        verdict
    }
}

impl MemberVerdict {
    fn new(name: &str, is_guest: bool, outcome: Outcome) -> Self {
        let (stdout, stderr, console, stats, findings, tests) = Default::default();
        Self {
            name: name.into(),
            is_guest,
            outcome,
            stdout,
            stderr,
            console,
            findings,
            tests,
            stats,
            faults: Vec::new(),
            post_mortem: None,
            tuning: None,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The output is left out, since it is long.
impl fmt::Debug for MemberVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemberVerdict")
            .field("name", &self.name)
            .field("outcome", &self.outcome)
            .finish_non_exhaustive()
    }
}

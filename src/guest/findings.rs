//! What is wrong in a guest although its status would not tell.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_findings::{Findings, LineSplitter, QUIET, Source, TapParser};
use tandem_os::{EventFlag, OsError};
use tandem_spec::{Error, ErrorKind, Finding, FindingKind, FindingRules, Outcome};

use crate::stop::deadline_after;

/// A guest's findings, as its threads share them.
pub(crate) struct KernelWatch {
    state: Mutex<FindingsState>,
    reads_tap: bool,
    /// Raised at a new finding, at a problem in the guest's set-up, and when the guest has ended.
    pub(crate) changed: EventFlag,
    /// Raised when the guest's thread has work: a report waits for time to pass, or a command has
    /// left the agent's channel to it.
    pub(super) needs_service: EventFlag,
}

type OnFinding = Box<dyn Fn(&Finding) + Send>;

struct FindingsState {
    findings: Findings,
    next_tick: Option<Instant>,
    /// How many findings there were when one was last returned as an error.
    returned_findings: usize,
    /// Those that a system has yet to pass on. A restore does not take them back.
    unshown: Vec<Finding>,
    set_up_problem: Option<Error>,
    on_finding: Option<OnFinding>,
}

/// The findings at a checkpoint, and how many of them had been returned.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedFindings(Findings, usize);

impl KernelWatch {
    pub(super) fn new(rules: &FindingRules) -> Result<Arc<Self>, OsError> {
        let findings = Findings::new(rules);
        Ok(Arc::new(Self {
            state: Mutex::new(FindingsState {
                findings,
                next_tick: None,
                returned_findings: 0,
                unshown: Vec::new(),
                set_up_problem: None,
                on_finding: None,
            }),
            reads_tap: rules.tap,
            changed: EventFlag::new()?,
            needs_service: EventFlag::new()?,
        }))
    }

    pub(super) fn save(&self) -> SavedFindings {
        let state = self.state.lock();
        SavedFindings(state.findings.clone(), state.returned_findings)
    }

    pub(super) fn restore(&self, SavedFindings(saved, returned): &SavedFindings) {
        self.change(|findings| findings.restore(saved));
        self.state.lock().returned_findings = *returned;
    }

    /// The findings that have come since the last call.
    pub(crate) fn take_unshown(&self) -> Vec<Finding> {
        std::mem::take(&mut self.state.lock().unshown)
    }

    pub(super) fn feed(&self, source: Source, bytes: &[u8]) {
        self.change(|findings| findings.feed(source, bytes));
    }

    /// Lets time pass for the reports that wait, and returns when it is to be called again.
    pub(super) fn tick(&self) -> Option<Instant> {
        if self.state.lock().next_tick.take_if(|at| *at <= Instant::now()).is_some() {
            self.change(Findings::tick);
        }
        self.state.lock().next_tick
    }

    pub(super) fn finish_boot(&self) {
        self.change(Findings::finish_boot);
    }

    pub(super) fn see_set_up_problem(&self, problem: &str) {
        self.see_failure(Error::new(ErrorKind::Agent, problem));
    }

    pub(super) fn see_failure(&self, error: Error) {
        self.state.lock().set_up_problem.get_or_insert(error);
        self.changed.raise();
    }

    pub(super) fn add_remote_crash(
        &self,
        message: String,
        post_mortem: Vec<String>,
        console: &[u8],
    ) {
        self.change(|findings| findings.add_remote_crash(message, post_mortem, console));
    }

    pub(super) fn add_mistake(&self, kind: FindingKind, message: String, lines: Vec<String>) {
        self.change(|findings| findings.add_mistake(kind, message, lines));
    }

    /// Calls `on_finding` with each new finding, under the lock of the findings.
    pub(super) fn set_on_finding(&self, on_finding: impl Fn(&Finding) + Send + 'static) {
        self.state.lock().on_finding = Some(Box::new(on_finding));
    }

    /// What the guest's init could not do, or why the host could not run a remote processor.
    pub(crate) fn set_up_problem(&self) -> Option<Error> {
        self.state.lock().set_up_problem.clone()
    }

    /// The finding that fails the guest, if one does.
    pub(crate) fn failure(&self) -> Option<Finding> {
        self.state.lock().findings.ledger.failure(0).cloned()
    }

    /// What `outcome` amounts to with the findings. An oops overrules whatever it may have caused;
    /// the other kinds give way to a failure of the guest's own.
    pub(crate) fn overrule(&self, outcome: Outcome) -> Outcome {
        let Some(finding) = self.failure() else { return outcome };
        let is_overruled = match outcome {
            Outcome::PoweredOff | Outcome::Reset => true,
            Outcome::Exited(status) if status.success() => true,
            Outcome::Exited(_) | Outcome::NoStatus(_) | Outcome::TimedOut => {
                finding.kind == FindingKind::Oops
            }
            _ => false,
        };
        if is_overruled { Outcome::Found(finding.into()) } else { outcome }
    }

    /// Fails at a finding that has come since the last call. `only_oops` leaves the others for later.
    pub(super) fn take_new_failure(&self, only_oops: bool) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let ledger = &state.findings.ledger;
        let failure = ledger.failure(state.returned_findings);
        let Some(finding) = failure.filter(|it| !only_oops || it.kind == FindingKind::Oops) else {
            return Ok(());
        };
        state.returned_findings = ledger.findings().count();
        Err(finding_error(finding))
    }

    /// Wraps a command's standard output, to read it as TAP if that was asked for.
    pub(super) fn output<'a>(self: &Arc<Self>, to: &'a mut dyn Write) -> CommandOutput<'a> {
        let tap = self.reads_tap.then(|| {
            let parser = Arc::new(Mutex::new(TapParser::default()));
            let (watch, fed) = (self.clone(), parser.clone());
            let see =
                move |line: &str| watch.change(|it| it.ledger.see_output(&mut fed.lock(), line));
            (LineSplitter::new(see), parser)
        });
        CommandOutput { watch: self.clone(), to, tap }
    }

    pub(super) fn add(&self, kind: FindingKind, message: String) {
        self.change(|findings| findings.add_own(kind, message));
    }

    /// A guest whose set-up has failed is reported for that alone.
    pub(super) fn add_unchecked(&self, why: impl Display) {
        if self.set_up_problem().is_none() {
            self.add(FindingKind::Warning, format!("the kernel cannot be checked: {why}"));
        }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Findings) -> T) -> T {
        read(&self.state.lock().findings)
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Findings)) {
        let FindingsState { findings, next_tick, on_finding, unshown, .. } =
            &mut *self.state.lock();
        let before = findings.ledger.findings().count();
        change(findings);
        for finding in findings.ledger.findings().skip(before) {
            on_finding.iter().for_each(|on_finding| on_finding(finding));
            unshown.push(finding.clone());
            self.changed.raise();
        }
        if next_tick.is_none() && findings.needs_ticks() {
            *next_tick = deadline_after(QUIET);
            self.needs_service.raise();
        }
    }
}

pub(super) fn finding_error(finding: &Finding) -> Error {
    Error::new(ErrorKind::Finding, format!("{finding}\n{}", finding.report))
}

pub(super) struct CommandOutput<'a> {
    watch: Arc<KernelWatch>,
    to: &'a mut dyn Write,
    tap: Option<(LineSplitter, Arc<Mutex<TapParser>>)>,
}

impl CommandOutput<'_> {
    /// Takes the results. A command that was cut short leaves those that it had printed.
    pub(super) fn finish(self) {
        if let Some((mut lines, parser)) = self.tap {
            lines.flush();
            self.watch.change(|findings| findings.ledger.finish_output(&mut parser.lock()));
        }
    }
}

impl Write for CommandOutput<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some((lines, _)) = &mut self.tap {
            lines.feed(bytes);
        }
        self.to.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

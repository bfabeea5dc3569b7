//! The thread that passes on a Linux guest's findings, and has its kernel checked before a pass.

use std::sync::Arc;

use tandem_os::EventFlag;
use tandem_spec::{Finding, FindingKind, Outcome};

use super::judge::Judge;
use super::referee::Referee;
use crate::guest::{Guest, State};

pub(super) type OnFinding = Arc<dyn Fn(&str, &Finding) + Send + Sync>;

pub(super) struct FindingsWatch {
    pub(super) name: String,
    pub(super) guest: Arc<Guest>,
    pub(super) judge: Arc<Judge>,
    pub(super) referee: Arc<Referee>,
    pub(super) on_finding: Option<OnFinding>,
}

impl FindingsWatch {
    /// Returns when the guest has ended.
    pub(super) fn run(self) {
        let (watch, mut passed_on, mut is_checked) = (self.guest.kernel_watch(), 0, false);
        loop {
            watch.changed.take();
            let has_ended = matches!(self.guest.state(), State::Ended(_));
            // Where nothing is judged, somebody may want to look around in the damaged kernel.
            let oops = watch.failure().filter(|finding| finding.kind == FindingKind::Oops);
            if let Some(oops) = oops.filter(|_| self.referee.has_judged_member()) {
                self.judge.see_end(Outcome::Found(oops.into()));
            }
            if let Some(problem) = watch.set_up_problem() {
                self.judge.see_end(Outcome::Failed(problem));
            }
            if !is_checked && (has_ended || self.referee.is_decided()) {
                self.check();
                self.referee.member_is_checked();
                is_checked = true;
            }
            for finding in &self.guest.findings()[passed_on..] {
                passed_on += 1;
                if let Some(on_finding) = self.on_finding.as_ref().filter(|_| !finding.is_allowed) {
                    on_finding(&self.name, finding);
                }
            }
            // A guest has all its findings before it counts as ended.
            if has_ended {
                return;
            }
            let decided = Some(self.referee.decided()).filter(|_| !is_checked);
            EventFlag::wait_for_any([&watch.changed].into_iter().chain(decided), None);
        }
    }

    fn check(&self) {
        if !self.referee.is_passing() {
            return;
        }
        self.guest.check_at_end();
        match (self.guest.kernel_watch().failure(), self.guest.state()) {
            (Some(finding), _) => self.judge.see_end(Outcome::Found(finding.into())),
            // A kernel that was not checked to the end has not been shown to be sound.
            (None, State::Ended(Outcome::TimedOut)) => self.referee.interrupt(Outcome::TimedOut),
            (None, State::Ended(Outcome::Stopped)) => self.referee.interrupt_if_stopped(),
            (None, _) => {}
        }
    }
}

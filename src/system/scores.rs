//! The rules by which a system passes or fails. They know no threads and no time.

use tandem_spec::{Outcome, status};

/// What the rules need to know of a member.
#[derive(Clone)]
pub(super) struct Entrant {
    pub(super) is_guest: bool,
    pub(super) is_judged: bool,
}

/// How the system ended.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Decision {
    pub(super) outcome: Outcome,
    /// The member that failed. `None` for a pass, and for what ended all alike, such as the deadline.
    pub(super) culprit: Option<usize>,
}

/// What the members have reported, and the decision that follows from it.
#[derive(Clone)]
pub(super) struct Scores {
    pub(super) entrants: Vec<Entrant>,
    /// By member: how it has passed or failed, if it has.
    pub(super) outcomes: Vec<Option<Outcome>>,
    pub(super) decision: Option<Decision>,
}

impl Scores {
    pub(super) fn new(entrants: Vec<Entrant>) -> Self {
        Self { outcomes: vec![None; entrants.len()], entrants, decision: None }
    }

    /// Whether the system cannot pass before this member has.
    pub(super) fn awaits(&self, member: usize) -> bool {
        let Entrant { is_guest, is_judged } = self.entrants[member];
        let none_is_judged = !self.entrants.iter().any(|it| it.is_judged);
        (is_judged || is_guest && none_is_judged) && self.outcomes[member].is_none()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.decision.as_ref().is_some_and(|it| it.outcome.exit_status() != status::SUCCESS)
    }

    pub(super) fn report(&mut self, member: usize, mut outcome: Outcome) {
        let is_success = outcome.exit_status() == status::SUCCESS;
        // A failure overturns a pass, because it happened before the member was stopped.
        let is_late = self.decision.is_some()
            && (is_success || matches!(outcome, Outcome::Stopped | Outcome::TimedOut));
        if self.has_failed() || is_late {
            return;
        }
        if is_success
            && !self.entrants[member].is_judged
            && self.entrants.iter().any(|it| it.is_judged)
        {
            outcome = Outcome::EndedEarly(outcome.into());
        }
        self.outcomes[member] = Some(outcome.clone());
        if outcome.exit_status() != status::SUCCESS {
            self.decision = Some(Decision { outcome, culprit: Some(member) });
        } else if !(0..self.entrants.len()).any(|member| self.awaits(member)) {
            self.decision = Some(Decision { outcome, culprit: None });
        }
    }

    /// A pass is overturned too: a run whose output was cut short is no success.
    pub(super) fn interrupt(&mut self, outcome: Outcome) {
        if !self.has_failed() {
            self.decision = Some(Decision { outcome, culprit: None });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `entrants` has a letter for each member: `g` for a guest, `p` for a process, in capitals if judged.
    fn decide(entrants: &str, reports: &[(usize, Outcome)]) -> Option<(u8, Option<usize>)> {
        let entrant =
            |it: char| Entrant { is_guest: matches!(it, 'g' | 'G'), is_judged: it.is_uppercase() };
        let mut scores = Scores::new(entrants.chars().map(entrant).collect());
        reports.iter().for_each(|(member, outcome)| scores.report(*member, outcome.clone()));
        scores.decision.map(|it| (it.outcome.exit_status(), it.culprit))
    }

    #[test]
    fn the_rules_of_a_verdict() {
        use Outcome::{Expected, Panicked, PoweredOff, Reset, Stopped};
        assert_eq!(decide("GPg", &[(0, Expected)]), None);
        assert_eq!(decide("GPg", &[(0, Expected), (1, Expected), (2, Stopped)]), Some((0, None)));
        assert_eq!(
            decide("GPg", &[(0, Expected), (2, Reset), (1, Expected)]),
            Some((123, Some(2)))
        );
        assert_eq!(decide("Gg", &[(0, Expected), (1, PoweredOff)]), Some((0, None)));
        assert_eq!(decide("Gg", &[(0, Expected), (1, Panicked)]), Some((123, Some(1))));
        assert_eq!(decide("Gg", &[(1, Stopped), (0, Panicked)]), Some((143, Some(1))));
        assert_eq!(decide("ggp", &[(0, Reset)]), None);
        assert_eq!(decide("ggp", &[(0, Reset), (1, PoweredOff)]), Some((0, None)));
    }
}

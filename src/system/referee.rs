//! Decides the whole system from what its members report, and ends it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_os::{Context, EventFlag};
use tandem_spec::{Error, Outcome};

use super::scores::{Entrant, Scores};
use crate::guest::Group;
use crate::stop::{StopToken, has_passed};

/// How long a run that was cut short still waits for the readers of its output.
const OUTPUT_GRACE: Duration = Duration::from_millis(500);

/// How long an outside process has between SIGTERM and SIGKILL.
pub(super) const PROCESS_GRACE: Duration = Duration::from_secs(2);

struct State {
    scores: Scores,
    /// The threads that judge members or pass their output on, and have not returned.
    busy_threads: usize,
    /// When the run was cut short from outside.
    interrupted_at: Option<Instant>,
    /// The members that have yet to call [`Referee::member_is_checked`].
    unchecked_members: usize,
    /// How many call that again after each restore.
    members_to_check: usize,
    /// Counts the restores.
    round: u64,
    /// While this is set, a pass leaves the members running, so that they can be restored.
    holds_pass: bool,
    /// When the members were told to end.
    ended_at: Option<Instant>,
}

impl State {
    fn is_final(&self) -> bool {
        self.scores.has_failed() || self.scores.decision.is_some() && self.unchecked_members == 0
    }
}

pub(super) struct Referee {
    state: Mutex<State>,
    /// Raised at each change of the state.
    changed: EventFlag,
    decided: EventFlag,
    /// Where it was at the start. The time in a debugger moves it.
    deadline: Option<Instant>,
    group: Arc<Group>,
    token: StopToken,
    /// The first is raised once the decision is final. The second is the token's.
    stop_flags: [Arc<EventFlag>; 2],
    end_processes: Box<dyn Fn() + Send + Sync>,
}

impl Referee {
    pub(super) fn new(
        entrants: Vec<Entrant>,
        deadline: Option<Instant>,
        token: StopToken,
        end_processes: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let unchecked_members = entrants.len();
        let scores = Scores::new(entrants);
        Ok(Self {
            state: Mutex::new(State {
                scores,
                busy_threads: 0,
                interrupted_at: None,
                unchecked_members,
                members_to_check: unchecked_members,
                round: 0,
                holds_pass: false,
                ended_at: None,
            }),
            decided: EventFlag::new()?,
            changed: EventFlag::new()?,
            deadline,
            group: Arc::new(Group::with_token(token.clone())),
            stop_flags: [Arc::new(EventFlag::new()?), token.flag().clone()],
            token,
            end_processes: Box::new(end_processes),
        })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Each member must end when one of these is raised.
    pub(super) fn stop_flags(&self) -> &[Arc<EventFlag>] {
        &self.stop_flags
    }

    /// Raised at the decision.
    pub(super) fn decided(&self) -> &EventFlag {
        &self.decided
    }

    pub(super) fn is_decided(&self) -> bool {
        self.state.lock().scores.decision.is_some()
    }

    /// Whether the decision is a pass, so far.
    pub(super) fn is_passing(&self) -> bool {
        let scores = &self.state.lock().scores;
        scores.decision.is_some() && !scores.has_failed()
    }

    pub(super) fn has_judged_member(&self) -> bool {
        self.state.lock().scores.entrants.iter().any(|it| it.is_judged)
    }

    /// Overturns a pass if the token has been used.
    pub(super) fn interrupt_if_stopped(&self) {
        if let Some(reason) = self.token.reason() {
            self.interrupt(reason);
        }
    }

    /// Says that one member has nothing more to show from before the decision: a process's output
    /// has been judged, or a guest's kernel checked. A pass ends the members only when all have said
    /// so. What they do while they are ended then cannot fail the run.
    pub(super) fn member_is_checked(&self) {
        self.update(|state| state.unchecked_members -= 1);
    }

    /// Says that one member will never have anything to show.
    pub(super) fn member_needs_no_check(&self) {
        self.update(|state| {
            state.unchecked_members -= 1;
            state.members_to_check -= 1;
        });
    }

    pub(super) fn round(&self) -> u64 {
        self.state.lock().round
    }

    pub(super) fn set_holds_pass(&self, holds_pass: bool) {
        self.update(|state| state.holds_pass = holds_pass);
    }

    /// Waits until the run has passed and is held, and returns false if its members end instead.
    pub(super) fn await_held_pass(&self) -> bool {
        loop {
            self.changed.take();
            match &*self.state.lock() {
                state if state.ended_at.is_some() => return false,
                state if state.is_final() => return true,
                _ => {}
            }
            // A thread that is stuck on its output reports neither the deadline nor the token.
            let deadline = self.deadline.map(|at| self.group.shift(at));
            if self.token.reason().is_some() || self.is_past_deadline() {
                return false;
            }
            EventFlag::wait_for_any([&self.changed, self.token.flag()], deadline);
        }
    }

    /// Goes back to before the decision, with only these members having passed. Returns false if it
    /// is too late for that.
    pub(super) fn rewind(&self, has_passed: impl Iterator<Item = bool>) -> bool {
        let state = &mut *self.state.lock();
        if state.ended_at.is_some() || state.scores.decision.is_some() && !state.is_final() {
            return false;
        }
        for (outcome, has_passed) in state.scores.outcomes.iter_mut().zip(has_passed) {
            *outcome = has_passed.then(|| outcome.take().unwrap_or(Outcome::Expected));
        }
        (state.scores.decision, state.unchecked_members) = (None, state.members_to_check);
        state.round += 1;
        self.decided.take();
        true
    }

    /// Whether a timeout now is that of several members, and so no one member's own.
    pub(super) fn is_past_shared_deadline(&self) -> bool {
        self.is_past_deadline() && self.state.lock().scores.entrants.len() > 1
    }

    /// Takes in how a member has passed or failed.
    pub(super) fn report(&self, member: usize, outcome: Outcome) {
        // The deadline and the token end all members, so the first to say so is not to blame.
        let of_all = match outcome {
            Outcome::TimedOut if self.is_past_deadline() => Some(Outcome::TimedOut),
            Outcome::Stopped => self.token.reason(),
            _ => None,
        };
        match of_all {
            Some(reason) => self.end_unless_decided(reason),
            None => self.update(|state| state.scores.report(member, outcome)),
        }
    }

    /// Ends the run for a reason that is about no member.
    pub(super) fn interrupt(&self, reason: Outcome) {
        self.update(|state| {
            state.scores.interrupt(reason);
            state.interrupted_at.get_or_insert_with(Instant::now);
        });
    }

    /// Ends the run for its owner. Output that is stuck is given up soon after.
    pub(super) fn stop(&self) {
        self.end_unless_decided(Outcome::Stopped);
        self.update(|state| _ = state.interrupted_at.get_or_insert_with(Instant::now));
    }

    /// Passes a run in which nothing is judged, as the last judged member would.
    pub(super) fn finish(&self) {
        if !self.has_judged_member() {
            self.end_unless_decided(Outcome::Served);
        }
    }

    /// Ends a run that has no decision yet, if its token was used or its deadline has passed.
    pub(super) fn enforce_limits(&self) {
        if let Some(reason) =
            self.token.reason().or(self.is_past_deadline().then_some(Outcome::TimedOut))
        {
            self.end_unless_decided(reason);
        }
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|at| self.group.shift(at) <= Instant::now())
    }

    fn end_unless_decided(&self, reason: Outcome) {
        self.update(|state| {
            if state.scores.decision.is_none() {
                state.scores.interrupt(reason);
            }
        });
    }

    /// Starts a thread that [`Self::wait`] waits for. Nobody joins it, since output can block for ever.
    pub(super) fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        let (referee, mut state) = (self.clone(), self.state.lock());
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(work)).is_err() {
                referee.interrupt(Outcome::Failed(Error::panicked()));
            }
            referee.update(|state| state.busy_threads -= 1);
        });
        thread.context("start a thread")?;
        state.busy_threads += 1;
        Ok(())
    }

    /// Waits for the decision and for the threads. A thread can be stuck on its output, so after the
    /// deadline or an interruption it gets only a moment more. Call it from one thread at a time.
    pub(super) fn wait(&self) {
        self.wait_until(None);
    }

    /// As [`Self::wait`], but returns false if `limit` passes first.
    pub(super) fn wait_until(&self, limit: Option<Instant>) -> bool {
        self.set_holds_pass(false);
        loop {
            self.changed.take();
            let mut state = self.state.lock();
            if state.scores.decision.is_some() && state.busy_threads == 0 {
                return true;
            }
            let reason = self.token.reason();
            if reason.is_some() {
                state.interrupted_at.get_or_insert_with(Instant::now);
            }
            let cut_short = state
                .interrupted_at
                .into_iter()
                .chain(self.deadline.map(|at| self.group.shift(at)))
                .min();
            // The time that a process is given to end is no sign of output that is stuck.
            let has_processes = state.scores.entrants.iter().any(|it| !it.is_guest);
            let processes_end =
                state.ended_at.filter(|_| has_processes).map(|at| at + PROCESS_GRACE);
            drop(state);
            let cut_short = cut_short.map(|at| processes_end.map_or(at, |end| end.max(at)));
            let give_up = cut_short.and_then(|at| at.checked_add(OUTPUT_GRACE));
            if has_passed(give_up) {
                let fallback =
                    if self.is_past_deadline() { Outcome::TimedOut } else { Outcome::Stopped };
                self.interrupt(reason.unwrap_or(fallback));
                return true;
            }
            if has_passed(limit) {
                return false;
            }
            let token = reason.is_none().then(|| &**self.token.flag());
            let wake_at = give_up.into_iter().chain(limit).min();
            EventFlag::wait_for_any([&self.changed].into_iter().chain(token), wake_at);
        }
    }

    /// The scores as they are now.
    pub(super) fn scores(&self) -> Scores {
        self.state.lock().scores.clone()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.scores.decision.is_some() {
            self.decided.raise();
        }
        let is_held = state.holds_pass && !state.scores.has_failed();
        if state.is_final() && !is_held && state.ended_at.is_none() {
            state.ended_at = Some(Instant::now());
            let outcome = state.scores.decision.as_ref().map(|it| &it.outcome);
            if let Some(
                Outcome::Panicked | Outcome::TripleFault | Outcome::TimedOut | Outcome::NoStatus(_),
            ) = outcome
            {
                self.group.rendezvous.ask_for_post_mortems();
            }
            // Processes go first. One that saw its guest leave might fail for that reason alone.
            (self.end_processes)();
            self.stop_flags[0].raise();
        }
        self.changed.raise();
    }
}

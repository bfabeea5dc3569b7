//! Running one system many times, each from the state in which it was first ready.

use std::sync::Arc;

use tandem_spec::{Error, Fault, FaultRules};

use super::System;
use super::builder::SystemBuilder;
use super::checkpoint::Checkpoint;
use super::prepare::PreparedSystem;
use super::process::HelperKind;
use super::start::StartOptions;
use super::verdict::Verdict;
use crate::guest::MOST_LISTED;

/// The search for the fewest faults ends after this many runs.
const MOST_TRIALS: usize = 200;

/// The runs of one system. It puts the guests back in place where it can, starts new ones from the
/// checkpoint where one has ended, and boots anew where there is no checkpoint.
pub struct Series {
    prepared: PreparedSystem,
    /// The system of the last run.
    system: Option<Arc<System>>,
    /// Whether that has passed, and its guests are paused.
    is_held: bool,
    checkpoint: Option<Arc<Checkpoint>>,
    takes_checkpoint: bool,
    /// How many of the faults of each run have struck before the checkpoint.
    faults_in_boot: usize,
}

impl SystemBuilder {
    /// Runs the system up to `runs` times, and returns the verdict of the first run that fails, or of
    /// the last. Each run has the [timeout](Self::timeout) to itself, and the next [seed](Self::seed).
    ///
    /// If a guest has a [command](crate::Builder::exec), the system boots once, and each run starts
    /// from a [checkpoint](System::checkpoint) before the commands. A system that has none, or cannot
    /// be saved, boots for each run.
    pub fn repeat(&self, runs: u64) -> Result<Verdict, Error> {
        Series::new(self.clone().prepare(HelperKind::Thread)?).repeat(runs, |_| {})
    }
}

impl Series {
    /// Starts nothing yet.
    pub fn new(prepared: PreparedSystem) -> Self {
        let takes_checkpoint = prepared.builder.spec.guests.iter().any(|(_, it)| it.exec.is_some());
        Self {
            prepared,
            system: None,
            is_held: false,
            checkpoint: None,
            takes_checkpoint,
            faults_in_boot: 0,
        }
    }

    /// Starts a single run, which the caller follows to its end.
    pub fn start(&mut self) -> Result<Arc<System>, Error> {
        Ok(self.system.insert(Arc::new(self.prepared.start(StartOptions::default())?)).clone())
    }

    /// The system of the last run.
    pub fn system(&self) -> Option<Arc<System>> {
        self.system.clone()
    }

    /// As [`SystemBuilder::repeat`]. `on_pass` gets the number of each run that passes, from 1.
    pub fn repeat(&mut self, runs: u64, mut on_pass: impl FnMut(u64)) -> Result<Verdict, Error> {
        let builder = &self.prepared.builder;
        if runs == 0 {
            return Err(Error::config("a system runs at least once"));
        } else if runs > 1 && builder.spec.guests.iter().any(|(_, guest)| guest.stdin) {
            return Err(Error::config(
                "standard input cannot be read again for each run; leave out `stdin`",
            ));
        } else if let Some(why) = builder.unsaveable().filter(|_| runs > 1) {
            builder.say(&format!("each run boots anew, since {why}"));
        }
        let first_seed = builder.spec.seed;
        self.takes_checkpoint &= runs > 1;
        let mut run = 0;
        loop {
            let seed = first_seed.map(|it| it.wrapping_add(run));
            run += 1;
            match self.run(&|rules| rules.seed = seed, run < runs)? {
                Some(mut verdict) if !verdict.passed() || run == runs => {
                    verdict.runs = run;
                    verdict.passed().then(|| on_pass(run));
                    return Ok(verdict);
                }
                _ => on_pass(run),
            }
        }
    }

    /// Call after a run has failed with `verdict`. Runs the system in silence with fewer and fewer of
    /// the faults that have struck, and returns the fewest with which it has failed in the same way.
    pub fn shrink(&self, verdict: &Verdict) -> Option<Vec<Fault>> {
        let struck = self.system.as_ref()?.faults();
        let (mut trials, mut count) = (Self::new(self.prepared.silenced()), 0);
        (trials.checkpoint, trials.takes_checkpoint) = (self.checkpoint.clone(), false);
        let mut search_among = |trials: &mut Self, faults: &[Fault]| {
            tandem_faults::shrink(faults, |faults| {
                count += 1;
                (count <= MOST_TRIALS && !self.prepared.is_stopped()).then_some(())?;
                let only_those =
                    |rules: &mut FaultRules| (rules.fault, rules.chaos) = (faults.into(), false);
                let trial = trials.run(&only_those, true).ok()?;
                Some(
                    trial.is_some_and(|it| {
                        it.outcome.name() == verdict.outcome.name() && !it.passed()
                    }),
                )
            })
        };
        let mut guests = self.prepared.builder.spec.guests.iter();
        let is_all_chaos = guests.all(|(_, guest)| guest.fault_rules.fault.is_empty());
        let mut search = |trials: &mut Self, faults: &[Fault]| {
            let longer = Vec::from_iter(faults.iter().map(tandem_faults::at_its_longest));
            let surer = (is_all_chaos && longer != faults).then(|| search_among(trials, &longer));
            surer.flatten().or_else(|| search_among(trials, faults))
        };
        let (in_boot, later) = struck.split_at(self.faults_in_boot.min(struck.len()));
        let all = [in_boot, &search(&mut trials, later)?].concat();
        if in_boot.is_empty() {
            return Some(all);
        }
        // The checkpoint holds the effects of the faults that struck during the boot. To leave one of
        // those out, each trial must boot anew.
        search(&mut Self { takes_checkpoint: false, ..Self::new(self.prepared.silenced()) }, &all)
            .or(Some(all))
    }

    /// Whether more runs could show which faults the last one has needed to fail.
    pub fn can_shrink(&self) -> bool {
        let (builder, count) =
            (&self.prepared.builder, self.system.as_ref().map_or(0, |it| it.faults().len()));
        let mut guests = builder.spec.guests.iter().map(|(_, guest)| guest);
        // Other runs would meet a peer or a user that has moved on.
        let is_closed = guests.clone().all(|it| {
            let sockets = &it.sockets;
            sockets.mbox_peer.is_empty()
                && sockets.ivshmem.is_empty()
                && sockets.ivshmem_plain.is_empty()
                && !it.stdin
                && it.gdb_stubs().next().is_none()
        });
        let least = if guests.any(|it| it.fault_rules.is_random()) { 1 } else { 2 };
        is_closed && (least..MOST_LISTED).contains(&count) && !self.prepared.is_stopped()
    }

    /// Makes one run, with the faults as `change` leaves them. With `may_hold`, it returns `None` for a
    /// pass whose guests can be restored for the next run.
    fn run(
        &mut self,
        change: &dyn Fn(&mut FaultRules),
        may_hold: bool,
    ) -> Result<Option<Verdict>, Error> {
        let held = self.system.take().filter(|_| std::mem::take(&mut self.is_held));
        let change_all =
            |system: &System| system.guests().for_each(|(_, it)| it.change_faults(change));
        let system = match held.filter(|it| it.restore_and(|| change_all(it)).is_ok()) {
            Some(system) => {
                system.guests().for_each(|(_, guest)| guest.resume());
                system
            }
            None => self.start_new(change)?,
        };
        self.system = Some(system.clone());
        // Quick guests can pass before they notice a stop such as Ctrl-C, and the series would go on.
        system.referee.interrupt_if_stopped();
        self.is_held = may_hold && self.checkpoint.is_some() && system.hold_after_pass();
        Ok((!self.is_held).then(|| system.wait()))
    }

    fn start_new(&mut self, change: &dyn Fn(&mut FaultRules)) -> Result<Arc<System>, Error> {
        let takes_checkpoint = self.takes_checkpoint && self.checkpoint.is_none();
        let options = StartOptions {
            from: self.checkpoint.clone(),
            takes_checkpoint,
            holds_pass: true,
            change_faults: Some(change),
        };
        let system = self.prepared.start(options)?;
        if takes_checkpoint {
            self.checkpoint = system.checkpoint.lock().as_ref().map(|(saved, _)| saved.clone());
            self.takes_checkpoint = self.checkpoint.is_some();
            self.faults_in_boot = self
                .checkpoint
                .iter()
                .flat_map(|it| &it.members)
                .map(|it| it.guest.faults_struck())
                .sum();
        }
        Ok(Arc::new(system))
    }
}

impl System {
    /// Waits for the decision. Returns true if it is a pass after which all guests are still there. They
    /// are then paused, so that nothing can overturn it.
    fn hold_after_pass(&self) -> bool {
        if !self.referee.await_held_pass() {
            return false;
        }
        self.guests().for_each(|(_, guest)| guest.pause());
        self.guests().all(|(_, guest)| guest.can_go_on()) && self.referee.is_passing()
    }

    /// Those of all guests, in the order in which they have struck.
    fn faults(&self) -> Vec<Fault> {
        let mut struck = Vec::from_iter(self.guests().flat_map(|(_, it)| it.faults_with_times()));
        struck.sort_by_key(|(time, _)| *time);
        struck.into_iter().map(|(_, fault)| fault).collect()
    }
}

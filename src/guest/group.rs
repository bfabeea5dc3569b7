//! The processors of one system, which a debugger holds together with their deadlines.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_machine::Boot;

use super::rendezvous::Rendezvous;
use crate::stop::StopToken;

/// While a debugger holds the deadlines back, each is at least this far away, so that no wait spins.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// A guest or a remote processor.
pub(super) trait Processor: Send + Sync {
    /// Calls `work` with the current boot, if there is one.
    fn visit_boot(&self, work: &mut dyn FnMut(&Boot));
}

struct Member {
    processor: Weak<dyn Processor>,
    /// Its vCPUs run only while this is false.
    is_held: Arc<AtomicBool>,
    /// The members whose debuggers hold it.
    holders: BTreeSet<usize>,
    /// Whether its own debugger holds every member now, also those that are still to join.
    holds_all: bool,
}

/// A moment to which the deadlines can be put back.
#[derive(Clone, Copy)]
pub(crate) struct TimeMark {
    at: Instant,
    standstill: Duration,
}

/// The time that debuggers have taken or that restores have undone, which no deadline counts.
#[derive(Default)]
struct Standstill {
    /// The members that their debuggers have stopped.
    stopped: BTreeSet<usize>,
    since: Option<Instant>,
    earlier: Duration,
}

/// Lock `members` before any processor.
#[derive(Default)]
pub(crate) struct Group {
    members: Mutex<Vec<Member>>,
    standstill: Mutex<Standstill>,
    pub(crate) rendezvous: Rendezvous,
}

impl Group {
    pub(crate) fn with_token(token: StopToken) -> Self {
        Self { rendezvous: Rendezvous::with_token(token), ..Self::default() }
    }

    /// Where a deadline that was set for `at` is now.
    pub(crate) fn shift(&self, at: Instant) -> Instant {
        let Standstill { since, earlier, .. } = *self.standstill.lock();
        let shifted = |at: Instant, by| at.checked_add(by).unwrap_or(at);
        let at = shifted(at, earlier);
        since.map_or(at, |since| {
            shifted(Instant::now(), at.saturating_duration_since(since).max(SHORTEST_WAIT))
        })
    }

    /// Where the deadlines stand now.
    pub(crate) fn mark(&self) -> TimeMark {
        TimeMark { at: Instant::now(), standstill: self.standstill.lock().earlier }
    }

    /// Gives each deadline the time back that it had left at `mark`.
    pub(crate) fn rewind(&self, mark: TimeMark) {
        self.standstill.lock().earlier = mark.standstill + mark.at.elapsed();
    }

    /// Returns the new member's number.
    pub(super) fn join(&self, processor: Weak<dyn Processor>, is_held: Arc<AtomicBool>) -> usize {
        let mut members = self.members.lock();
        let holders = BTreeSet::from_iter((0..members.len()).filter(|&it| members[it].holds_all));
        is_held.store(!holders.is_empty(), Ordering::SeqCst);
        members.push(Member { processor, is_held, holders, holds_all: false });
        members.len() - 1
    }

    /// Stops the member `holder` for its debugger, with the deadlines and, unless `alone`, all others.
    pub(super) fn hold(&self, holder: usize, alone: bool) {
        let mut members = self.members.lock();
        members[holder].holds_all = !alone;
        let mut standstill = self.standstill.lock();
        standstill.stopped.insert(holder);
        standstill.since.get_or_insert_with(Instant::now);
        drop(standstill);
        // All flags come first, so that the processors stop at nearly the same time.
        let mut stopping = Vec::new();
        for (_, member) in members.iter_mut().enumerate().filter(|it| !alone || it.0 == holder) {
            member.holders.insert(holder);
            member.is_held.store(true, Ordering::SeqCst);
            stopping.extend(member.processor.upgrade());
        }
        stopping.iter().for_each(|processor| processor.visit_boot(&mut Boot::hold));
    }

    /// The latest order wins: `holder` runs even if another debugger has stopped it. Otherwise two
    /// debuggers could not take turns.
    pub(super) fn release(&self, holder: usize) {
        let mut members = self.members.lock();
        members[holder].holds_all = false;
        for (index, member) in members.iter_mut().enumerate() {
            member.holders.retain(|&it| it != holder && index != holder);
            if member.holders.is_empty() && member.is_held.load(Ordering::SeqCst) {
                let processor = member.processor.upgrade();
                processor.iter().for_each(|it| it.visit_boot(&mut Boot::release));
                // A processor that has no boot has not had its flag cleared, and may get one meanwhile.
                if member.is_held.swap(false, Ordering::SeqCst) {
                    processor.iter().for_each(|it| it.visit_boot(&mut Boot::release));
                }
            }
        }
        let standstill = &mut *self.standstill.lock();
        standstill.stopped.remove(&holder);
        if let Some(since) = standstill.since.take_if(|_| standstill.stopped.is_empty()) {
            standstill.earlier += since.elapsed();
        }
    }
}

//! Watches one end of a link through one boot, for the trace, the checker, the debugger and faults.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_checker::{Mistake, RegisterChecker, Rings};
use tandem_devices::observer::{Source, Step};
use tandem_link::{Event, SharedMemory};
use tandem_postmortem::LinkView;
use tandem_spec::{Fault, FaultAction};
use tandem_trace::Row;

use super::injection::StruckLink;

const RECENT_STEPS: usize = 32;
const KICK: Event = Event::Data(tandem_rpmsg::CHANNEL as usize);

// A device finds a mistake under its lock, where the vCPU's registers are out of reach. The mistake
// waits here until the same thread has finished the access.
thread_local!(static MISTAKES_AWAITING_BACKTRACE: RefCell<Vec<Mistake>> = const { RefCell::new(Vec::new()) });

/// The mistakes of the access that this vCPU's thread has just served.
pub(crate) fn take_mistakes_of_access() -> Vec<Mistake> {
    MISTAKES_AWAITING_BACKTRACE.take()
}

pub(crate) struct LinkWatch {
    /// Such as "link control".
    pub(crate) name: String,
    pub(crate) memory: Arc<SharedMemory>,
    /// A mailbox's side, or ivshmem's ID.
    pub(crate) side: u16,
    pub(crate) row: Option<Row>,
    pub(crate) is_checked: bool,
    pub(crate) state: Mutex<LinkHistory>,
}

#[derive(Clone, Default)]
pub(crate) struct LinkHistory {
    registers: RegisterChecker,
    /// `None` for ivshmem.
    rings: Option<Rings>,
    pub(crate) recent: VecDeque<Step>,
}

impl LinkHistory {
    pub(crate) fn new(rings: Option<Rings>) -> Mutex<Self> {
        Mutex::new(Self { rings, ..Self::default() })
    }
}

impl LinkWatch {
    pub(crate) fn see(&self, step: Step) {
        let LinkHistory { registers, rings, recent } = &mut *self.state.lock();
        recent.drain(..recent.len().saturating_sub(RECENT_STEPS - 1));
        recent.push_back(step);
        let mut mistakes = Vec::from_iter(registers.see(step));
        let is_own_kick = matches!(step, Step::Signal { event: KICK, .. });
        let is_kick = is_own_kick
            || matches!(step, Step::Hold(Source::Event(KICK)) | Step::Deliver(Source::Event(KICK)));
        // A message is written before its doorbell rings, and read after that has interrupted.
        self.row.iter().filter(|_| !is_own_kick).for_each(|row| row.step(step));
        match rings {
            Some(rings) if is_kick => {
                for (is_own, message) in rings.see_doorbell(&self.reader(), is_own_kick) {
                    let verb = if is_own { "send" } else { "receive" };
                    self.row.iter().for_each(|row| {
                        row.note("rpmsg", format!("{verb} rpmsg {}", rings.describe(&message)))
                    });
                }
                mistakes.extend(is_own_kick.then(|| rings.take_mistakes()).into_iter().flatten());
            }
            Some(rings) if matches!(step, Step::Peer { .. }) => rings.see_peer_change(),
            _ => {}
        }
        self.row.iter().filter(|_| is_own_kick).for_each(|row| row.step(step));
        if self.is_checked {
            MISTAKES_AWAITING_BACKTRACE.with_borrow_mut(|all| {
                all.extend(mistakes.into_iter().map(|it| self.with_link_name(it)))
            });
        }
    }

    /// The mistakes that only the end of the run shows. `is_at_rest` says that the guest was not
    /// stopped in the middle of its work, where anything may still be undone.
    pub(crate) fn last_mistakes(&self, view: &LinkView, is_at_rest: bool) -> Vec<Mistake> {
        let LinkHistory { registers, rings, .. } = &mut *self.state.lock();
        let mut mistakes = Vec::from_iter(
            view.held()
                .iter()
                .filter(|_| is_at_rest)
                .filter_map(|it| registers.held_at_end(it.source, it.why)),
        );
        if let Some(rings) = rings {
            if is_at_rest {
                rings.check_kicked(&self.reader());
            }
            mistakes.extend(rings.take_mistakes());
        }
        mistakes.into_iter().map(|it| self.with_link_name(it)).collect()
    }

    /// What only an observer can know: the DATA that has interrupted on its own vector, and has had
    /// no acknowledgement.
    pub(crate) fn unacknowledged(&self) -> Vec<Source> {
        let LinkHistory { registers, rings, .. } = &*self.state.lock();
        let is_rpmsg = |channel| {
            Event::Data(channel) == KICK && rings.as_ref().is_some_and(Rings::is_connected)
        };
        registers
            .unacknowledged()
            .filter(|&it| !is_rpmsg(it))
            .map(|it| Source::Event(Event::Data(it)))
            .collect()
    }

    fn with_link_name(&self, mistake: Mistake) -> Mistake {
        Mistake { message: format!("{}: {}", self.name, mistake.message), ..mistake }
    }

    fn reader(&self) -> impl Fn(usize, &mut [u8]) -> bool {
        |offset, into| self.memory.file().read_exact_at(into, offset as u64).is_ok()
    }
}

impl StruckLink for LinkWatch {
    fn corrupt(&self, action: FaultAction) -> bool {
        let damage = self.state.lock().rings.as_ref().and_then(|rings| match action {
            FaultAction::CorruptIndex => rings.corrupt_index(&self.reader()),
            _ => rings.corrupt_descriptor(&self.reader()),
        });
        damage.is_some_and(|(at, bytes)| self.memory.file().write_all_at(&bytes, at as u64).is_ok())
    }

    fn note(&self, fault: &Fault) {
        self.row.iter().for_each(|row| row.note("fault", format!("fault {fault}")));
    }
}

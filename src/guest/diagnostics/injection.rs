//! Carries out the faults that strike one processor, over all its boots.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_devices::observer::{Effect, Source, Step, Until};
use tandem_faults::{EventKey, Injector, Target};
use tandem_link::{CHANNELS, Event};
use tandem_machine::Gate;
use tandem_os::EventFlag;
use tandem_spec::{Error, Fault, FaultAction, FaultEvent, FaultRules, FaultSpec};

/// How many of the faults that have struck a processor are listed.
pub(crate) const MOST_LISTED: usize = 4096;
const USUAL_TIME: Duration = Duration::from_millis(10);
/// Long enough for a guest to have served the event before it, so that the two do not merge.
const UNTIL_INVENTED: Duration = Duration::from_millis(5);
const UNTIL_DRIVER_OK: Duration = Duration::from_millis(500);
/// A guest that is to restart stands still until its thread has ended the boot.
const UNTIL_RESTART: Duration = Duration::from_secs(3600);

/// What a checkpoint keeps.
#[derive(Clone, Default)]
pub(crate) struct FaultHistory {
    counts: Injector,
    /// The time only puts the faults of several processors in order.
    pub(crate) struck: Vec<(Instant, Fault)>,
}

struct State {
    rules: FaultRules,
    /// `None` during a restore, whose changes to the links are no events.
    history: Option<FaultHistory>,
}

pub(crate) struct Faults {
    target: Target,
    gate: Arc<Gate>,
    restart: Arc<EventFlag>,
    state: Mutex<State>,
}

/// What faults need of the link on which they strike.
pub(crate) trait StruckLink {
    /// Returns false if the link has nothing that `action` could corrupt.
    fn corrupt(&self, action: FaultAction) -> bool;
    fn note(&self, fault: &Fault);
}

impl Faults {
    /// `restart` is the guest's flag. `has_ivshmem` says that a channel may be a vector.
    pub(crate) fn new(
        target: Target,
        rules: &FaultRules,
        has_ivshmem: bool,
        (gate, restart): (Arc<Gate>, Arc<EventFlag>),
    ) -> Result<Self, Error> {
        for fault in rules.fault.iter().filter(|it| target.is_meant_by(&it.0)) {
            let why = match &fault.0 {
                FaultSpec { link: Some(link), .. } if target.link_named(link).is_none() => {
                    format!("there is no link {link:?}; name one, or give its place from 0")
                }
                FaultSpec { channel: Some(channel), .. }
                    if !has_ivshmem && usize::from(*channel) >= CHANNELS =>
                {
                    format!("a mailbox has the channels 0 to {}", CHANNELS - 1)
                }
                _ => continue,
            };
            return Err(Error::config(why).about(format!("fault {fault}")));
        }
        let state =
            Mutex::new(State { rules: rules.clone(), history: Some(FaultHistory::default()) });
        Ok(Self { target, gate, restart, state })
    }

    pub(crate) fn change_rules(&self, change: &dyn Fn(&mut FaultRules)) {
        change(&mut self.state.lock().rules);
    }

    pub(crate) fn seed(&self) -> Option<u64> {
        let rules = &self.state.lock().rules;
        rules.seed.filter(|_| rules.is_random())
    }

    pub(crate) fn struck(&self) -> Vec<(Instant, Fault)> {
        self.state.lock().history.as_ref().map(|it| it.struck.clone()).unwrap_or_default()
    }

    pub(crate) fn history(&self) -> Option<FaultHistory> {
        self.state.lock().history.clone()
    }

    /// With `None`, no fault strikes until the next call.
    pub(crate) fn set_history(&self, history: Option<FaultHistory>) {
        self.state.lock().history = history;
    }

    /// For what the guest sends, and for a peer's arrival.
    pub(crate) fn see_step(&self, link: usize, step: Step, on: &dyn StruckLink) {
        let (event, channel) = match step {
            Step::Signal { event: Event::Data(channel), .. } => {
                (FaultEvent::SentData, Some(channel))
            }
            Step::Signal { event: Event::TxDone(channel), .. } => {
                (FaultEvent::SentTxDone, Some(channel))
            }
            Step::Ring { vector, is_heard: true, .. } => {
                (FaultEvent::SentData, Some(vector.into()))
            }
            Step::Peer { is_attached: true, .. } => (FaultEvent::Arrival, None),
            _ => return,
        };
        self.strike(link, event, channel, on).for_each(drop);
    }

    /// For a signal that has come.
    pub(crate) fn disturb(&self, link: usize, source: Source, on: &dyn StruckLink) -> Vec<Effect> {
        let (event, channel) = match source {
            Source::Event(Event::Data(channel)) | Source::Vector(channel) => {
                (FaultEvent::Data, channel)
            }
            Source::Event(Event::TxDone(channel)) => (FaultEvent::TxDone, channel),
        };
        let effect = |fault: FaultSpec| effect_of(&fault, source);
        self.strike(link, event, Some(channel), on).filter_map(effect).collect()
    }

    /// Counts an event, and does what its faults do apart from the signal itself.
    fn strike(
        &self,
        link: usize,
        event: FaultEvent,
        channel: Option<usize>,
        on: &dyn StruckLink,
    ) -> impl Iterator<Item = FaultSpec> {
        let key = EventKey { link, event, channel: channel.and_then(|it| it.try_into().ok()) };
        let State { rules, history } = &mut *self.state.lock();
        let Some(FaultHistory { counts, struck }) = history else { return Vec::new().into_iter() };
        let mut faults = counts.see(&self.target, rules, key);
        faults.retain(|fault| !fault.0.corrupts() || on.corrupt(fault.0.action));
        for fault in &faults {
            match fault.0.action {
                FaultAction::Stall => self.gate.stall(fault.0.time.unwrap_or(USUAL_TIME)),
                FaultAction::LateDriverOk => {
                    self.gate.stall(fault.0.time.unwrap_or(UNTIL_DRIVER_OK))
                }
                FaultAction::Restart => {
                    self.gate.stall(UNTIL_RESTART);
                    self.restart.raise();
                }
                _ => {}
            }
            on.note(fault);
            struck.extend((struck.len() < MOST_LISTED).then(|| (Instant::now(), fault.clone())));
        }
        Vec::from_iter(faults.into_iter().map(|fault| fault.0)).into_iter()
    }
}

fn effect_of(fault: &FaultSpec, source: Source) -> Option<Effect> {
    use FaultAction::*;
    let hold = |until, usual| Effect::Hold(until, fault.time.unwrap_or(usual));
    let invent = |source| Effect::Invent(source, fault.time.unwrap_or(UNTIL_INVENTED));
    let channel = usize::from(fault.channel?);
    Some(match (fault.action, source, fault.event) {
        (Drop | Restart, ..) => Effect::Drop,
        (Delay, ..) => hold(Until::Time, USUAL_TIME),
        (Merge, ..) => hold(Until::NextOfSource, USUAL_TIME),
        (Reorder, ..) => hold(Until::Overtaken, USUAL_TIME),
        (Withhold | WithholdBuffers, ..) => hold(Until::WithholdEnds, Duration::MAX),
        (Duplicate, ..) => invent(source),
        (Invent, Source::Vector(_), FaultEvent::Data) => invent(Source::Vector(channel)),
        (Invent, Source::Event(_), _) if channel >= CHANNELS => return None,
        (Invent, Source::Event(_), FaultEvent::Data) => invent(Source::Event(Event::Data(channel))),
        (Invent, Source::Event(_), _) => invent(Source::Event(Event::TxDone(channel))),
        (Invent | Stall | LateDriverOk | CorruptIndex | CorruptDescriptor, ..) => return None,
    })
}

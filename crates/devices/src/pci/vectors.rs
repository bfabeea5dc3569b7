//! From a device's eventfds to the guest's MSI-X interrupts.
//!
//! Each eventfd is a *source*. A source is *live* while nothing masks it. A signal interrupts if its
//! source is live, and is *held* until then otherwise. KVM delivers the signals of an attached
//! [`Irqfd`]. All others are *relayed*: read from the eventfd and remembered here.
//!
//! A set of sources or of vectors is a `u64` with one bit for each.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_os::EventFlag;
use tandem_spec::Outcome;

use super::irqfd::{self, Irqfd};
use super::msix::{MsixTable, VectorState, VectorStatus};
use crate::delay_line::{DelayLine, DelayLineState};
use crate::delivery::DeliveryPath;
use crate::host::{EventLoop, Host, Msi, Result};
use crate::observer::{self, Observers, Step};

pub(crate) const ALL: u64 = u64::MAX;

/// The part of [`Vectors`] that a snapshot saves: everything but the descriptors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VectorsState {
    msix: MsixTable,
    enabled: u64,
    held: u64,
    unconsumed: u64,
    /// A boot that has faults is not kept on disk.
    #[serde(skip)]
    delayed: DelayLineState,
}

struct Source {
    signal: Arc<EventFlag>,
    irqfd: Option<Irqfd>,
    /// How many signals the VMM has read. With an irqfd, one that only waited for an unmask does not count.
    taken: u64,
}

/// A device's interrupt sources. Source `n` uses MSI-X vector `n`, unless the table has only one
/// vector, which all sources then share.
pub(crate) struct Vectors {
    host: Arc<dyn Host>,
    path: DeliveryPath,
    msix: MsixTable,
    sources: Vec<Source>,
    /// The sources that the device's own enable register lets through.
    enabled: u64,
    /// The sources that were relayed, and whose interrupt has not been sent yet.
    undelivered: u64,
    /// The sources that were relayed and not consumed since, whether or not they interrupted.
    unconsumed: u64,
    is_quiesced: bool,
    /// Whether signals must not overtake each other. An unmask then attaches irqfds before any signal has come.
    keeps_order: bool,
    observers: Observers,
    /// With faults, the signals pass through this first.
    delay_line: Option<DelayLine>,
    /// What the observers call each source. One without a name is hidden from them.
    name_of: fn(usize) -> Option<observer::Source>,
}

impl Vectors {
    pub(crate) fn new(host: Arc<dyn Host>, count: u16, path: DeliveryPath) -> Self {
        Self {
            host,
            path,
            msix: MsixTable::new(count),
            sources: Vec::new(),
            enabled: ALL,
            undelivered: 0,
            unconsumed: 0,
            is_quiesced: false,
            keeps_order: true,
            observers: Observers::default(),
            delay_line: None,
            name_of: |_| None,
        }
    }

    /// For a guest that finds the order of events in memory. It saves attaching irqfds that are never used.
    pub(crate) fn in_any_order(self) -> Self {
        Self { keeps_order: false, ..self }
    }

    pub(crate) fn observed_by(
        self,
        observers: Observers,
        name_of: fn(usize) -> Option<observer::Source>,
    ) -> Self {
        Self { observers, name_of, ..self }
    }

    /// Lets the observers' faults strike, if they have any. `on_alarm` must call [`Self::on_alarm`].
    pub(crate) fn allow_faults(
        &mut self,
        event_loop: &dyn EventLoop,
        on_alarm: impl Fn() + Send + 'static,
    ) -> Result {
        let Some(disturber) = self.observers.disturber.clone() else { return Ok(()) };
        let timer = event_loop.new_timer()?;
        timer.watch(Box::new(move || {
            on_alarm();
            Ok(())
        }));
        self.delay_line = Some(DelayLine::new(disturber, timer));
        Ok(())
    }

    pub(crate) fn on_alarm(&mut self) {
        self.delay_line.iter_mut().for_each(DelayLine::forget_alarm);
        self.collect(0);
    }

    /// Call before the guest is told that a peer has come or gone.
    pub(crate) fn end_delays(&mut self) {
        if self.delay_line.is_some() {
            self.collect(ALL);
            self.delay_line.iter_mut().for_each(DelayLine::hurry);
            self.collect(0);
        }
    }

    /// Adds the next source, of at most 64. `on_signal` must pass its argument to [`Self::on_signal`].
    pub(crate) fn connect(
        &mut self,
        signal: Arc<EventFlag>,
        event_loop: &dyn EventLoop,
        on_signal: impl Fn(usize) -> bool + Send + 'static,
    ) -> Result {
        let source = self.sources.len();
        let irqfd = match self.path {
            DeliveryPath::Kernel => {
                let rewatch =
                    event_loop.stand_in(signal.clone(), Box::new(move || on_signal(source)));
                Some(Irqfd::new(&*self.host, signal.clone(), rewatch))
            }
            DeliveryPath::Vmm => {
                event_loop.watch(signal.clone(), Box::new(move || _ = on_signal(source)));
                None
            }
        };
        self.sources.push(Source { signal, irqfd, taken: 0 });
        self.deliver();
        self.attach(1 << source)
    }

    /// Adds a source that only the device raises. It calls [`Self::collect`] each time.
    pub(crate) fn connect_own(&mut self, signal: Arc<EventFlag>) {
        self.sources.push(Source { signal, irqfd: None, taken: 0 });
    }

    /// Returns whether the event loop should go on watching the source.
    pub(crate) fn on_signal(&mut self, source: usize) -> bool {
        let mut goes_on = true;
        match (self.message(source), &mut self.sources[source].irqfd) {
            (Some(msi), Some(irqfd)) if irqfd.is_due() => {
                if let Err(error) = irqfd.attach_if_raised(&*self.host, msi) {
                    self.host.shut_down(Outcome::Failed(error.into()));
                }
            }
            (None, Some(irqfd)) => goes_on = irqfd.count_masked_wakeup(),
            _ => {}
        }
        self.collect(1 << source);
        goes_on
    }

    /// While this is set no source is live, whatever the masks say.
    pub(crate) fn set_quiesced(&mut self, is_quiesced: bool) -> Result {
        self.delay_line.iter_mut().for_each(|line| line.set_still(is_quiesced));
        self.change_masks(|vectors| vectors.is_quiesced = is_quiesced);
        if !is_quiesced {
            return self.attach(ALL);
        }
        // A change of an irqfd takes long, so one stays attached if KVM delivers its signals at once.
        // No vCPU runs now, so only the host could raise it.
        let (host, mut irqfds) = self.irqfds(ALL);
        irqfds.try_for_each(|(irqfd, _)| irqfd.flush(host))
    }

    pub(crate) fn save(&mut self) -> VectorsState {
        let held = self.held(ALL);
        let (msix, enabled, unconsumed) = (self.msix.clone(), self.enabled, self.unconsumed);
        let delayed = self.delay_line.as_mut().map(|it| it.state().clone()).unwrap_or_default();
        VectorsState { msix, enabled, held, unconsumed, delayed }
    }

    pub(crate) fn restore(&mut self, state: &VectorsState) -> Result {
        // Quiesce meanwhile, or a signal from before the restore could be delivered under the
        // restored masks.
        let was_quiesced = self.is_quiesced;
        self.set_quiesced(true)?;
        self.discard(ALL);
        (self.msix, self.enabled) = (state.msix.clone(), state.enabled);
        (self.undelivered, self.unconsumed) = (state.held, state.unconsumed);
        self.delay_line.iter_mut().for_each(|line| line.state().clone_from(&state.delayed));
        let (host, irqfds) = self.irqfds(ALL);
        irqfds
            .filter(|(it, msi)| it.attached_to() != *msi)
            .try_for_each(|(it, _)| it.detach(host))?;
        self.set_quiesced(was_quiesced)
    }

    pub(crate) fn reset(&mut self) -> Result {
        self.restore(&VectorsState {
            msix: self.msix.cleared(),
            enabled: ALL,
            held: 0,
            unconsumed: 0,
            delayed: DelayLineState::default(),
        })
    }

    /// Drops the waiting signals of `sources` without delivering them.
    pub(crate) fn discard(&mut self, sources: u64) {
        for source in self.connected_among(self.raised(sources)) {
            self.sources[source].signal.take();
        }
        self.delay_line.iter_mut().for_each(|line| line.discard(sources));
        self.undelivered &= !sources;
        self.unconsumed &= !sources;
    }

    pub(crate) fn connected(&self) -> usize {
        self.sources.len()
    }

    pub(crate) fn msix(&self) -> &MsixTable {
        &self.msix
    }

    /// How many signals of `sources` the VMM has read from their eventfds.
    pub(crate) fn count_taken(&self, sources: u64) -> u64 {
        self.connected_among(sources).map(|source| self.sources[source].taken).sum()
    }

    /// Reads the eventfds of those of `sources` that are relayed, and delivers or holds each signal.
    pub(crate) fn collect(&mut self, sources: u64) {
        let taken = self.take(self.relayed(sources));
        self.undelivered |= taken;
        self.unconsumed |= taken;
        self.deliver();
        self.notify(Step::Hold, taken & self.undelivered);
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(&mut MsixTable)) -> Result {
        self.change_by_guest(|vectors| change(&mut vectors.msix))
    }

    pub(crate) fn set_enabled(&mut self, sources: u64) -> Result {
        self.change_by_guest(|vectors| vectors.enabled = sources)
    }

    /// Handles a read of the MSI-X BAR.
    pub(crate) fn read(&mut self, offset: u64, data: &mut [u8]) {
        let pending = if MsixTable::shows_pending(offset) { self.pending() } else { 0 };
        self.msix.read(offset, data, pending);
    }

    /// The pending bit array: the vectors with a signal that only an MSI-X mask holds back.
    pub(crate) fn pending(&mut self) -> u64 {
        let held = self.held(self.enabled);
        let masked = |&source: &usize| self.status(source) == VectorStatus::Masked;
        self.vectors_of(set_of(self.connected_among(held).filter(masked)))
    }

    /// Those of `sources` that will interrupt when they go live.
    pub(crate) fn held(&mut self, sources: u64) -> u64 {
        self.collect(sources);
        sources & self.undelivered
    }

    /// Those of `sources` that were relayed, and not consumed since.
    pub(crate) fn unconsumed(&mut self, sources: u64) -> u64 {
        self.collect(sources);
        sources & self.unconsumed
    }

    /// Clears the held signals of `sources`, so that they never interrupt. Returns the sources that
    /// had one.
    pub(crate) fn consume(&mut self, sources: u64) -> u64 {
        let held = sources & self.undelivered;
        for source in self.connected_among(held) {
            let Source { irqfd, taken, .. } = &mut self.sources[source];
            *taken += u64::from(irqfd.is_some());
        }
        self.notify(Step::Poll, held);
        self.undelivered &= !sources;
        self.unconsumed &= !sources;
        held
    }

    /// Those of `sources` that would interrupt now.
    pub(crate) fn live(&self, sources: u64) -> u64 {
        set_of(self.connected_among(sources).filter(|&source| self.message(source).is_some()))
    }

    /// Each vector as a debugger sees it.
    pub(crate) fn states(&mut self) -> Vec<VectorState> {
        let (held, pending) = (self.held(ALL), self.pending());
        let [held, live] = [held, self.live(ALL)].map(|sources| self.vectors_of(sources));
        let state = |(vector, (Msi { address, data }, masked)): (usize, _)| {
            let [pending, held, live] = [pending, held, live].map(|set| set >> vector & 1 != 0);
            VectorState { address, data, masked, pending, held, live }
        };
        self.msix.entries().enumerate().map(state).collect()
    }

    fn vectors_of(&self, sources: u64) -> u64 {
        if self.msix.len() == 1 { sources.min(1) } else { sources }
    }

    fn change_by_guest(&mut self, change: impl FnOnce(&mut Self)) -> Result {
        let before = self.live(ALL);
        self.change_masks(|vectors| {
            change(vectors);
            let now = vectors.live(ALL);
            if now != before {
                let (unmasked, masked) = (now & !before, before & !now);
                vectors.observers.notify(Step::Masks { unmasked, masked });
            }
        });
        let has_changed = |(irqfd, message): &(&mut Irqfd, Option<Msi>)| {
            message.is_none() || irqfd.attached_to().is_some_and(|it| Some(it) != *message)
        };
        let (host, irqfds) = self.irqfds(before);
        irqfd::mask(host, irqfds.filter(has_changed).map(|(irqfd, _)| irqfd).collect())?;
        self.attach(!before)
    }

    /// Attaches the irqfds of those of `sources` that are live, unless that is left to their next signal.
    fn attach(&mut self, sources: u64) -> Result {
        let (host, irqfds) = self.irqfds(if self.keeps_order { self.live(sources) } else { 0 });
        irqfd::attach_unless_just_masked(
            host,
            irqfds.filter_map(|(it, msi)| Some((it, msi?))).collect(),
        )
    }

    fn change_masks(&mut self, change: impl FnOnce(&mut Self)) {
        // Signals that came before the change fall under the old masks.
        self.collect(ALL);
        change(self);
        self.deliver();
        for source in self.connected_among(self.live(ALL)) {
            self.sources[source].irqfd.iter_mut().for_each(Irqfd::unmask);
        }
    }

    /// The irqfds of `sources`, each with its message unless that is masked.
    fn irqfds(
        &mut self,
        sources: u64,
    ) -> (&dyn Host, impl Iterator<Item = (&mut Irqfd, Option<Msi>)>) {
        let messages =
            Vec::from_iter(self.connected_among(sources).map(|it| self.unmasked_message(it)));
        let chosen = self
            .sources
            .iter_mut()
            .enumerate()
            .filter(move |(source, _)| sources >> source & 1 != 0);
        (
            &*self.host,
            chosen.zip(messages).filter_map(|((_, it), msi)| Some((it.irqfd.as_mut()?, msi))),
        )
    }

    /// Those of `sources` whose eventfd is ours to read.
    fn relayed(&self, sources: u64) -> u64 {
        let is_kvms = |source, irqfd: &Irqfd| {
            irqfd.attached_to().is_some() || irqfd.is_due() && self.message(source).is_some()
        };
        let is_ours = |&source: &usize| {
            !self.sources[source].irqfd.as_ref().is_some_and(|irqfd| is_kvms(source, irqfd))
        };
        set_of(self.connected_among(sources).filter(is_ours))
    }

    /// Sends an interrupt for each relayed signal whose source is live. Sources that share a vector
    /// get one interrupt between them.
    fn deliver(&mut self) {
        let due = self.live(self.undelivered);
        self.notify(Step::Deliver, due);
        self.undelivered &= !due;
        let messages = members(self.vectors_of(due)).filter_map(|it| self.msix.status(it).msi());
        for msi in messages {
            self.host.send(msi);
        }
    }

    fn status(&self, source: usize) -> VectorStatus {
        self.msix.status(if self.msix.len() == 1 { 0 } else { source })
    }

    /// The MSI that `source` sends, or `None` if it is not live.
    fn message(&self, source: usize) -> Option<Msi> {
        self.unmasked_message(source).filter(|_| !self.is_quiesced)
    }

    fn unmasked_message(&self, source: usize) -> Option<Msi> {
        self.status(source).msi().filter(|_| self.enabled >> source & 1 != 0)
    }

    fn raised(&self, sources: u64) -> u64 {
        if sources == 0 {
            return 0;
        }
        let raised = EventFlag::raised_among(
            self.connected_among(sources).map(|it| &*self.sources[it].signal),
        );
        self.connected_among(sources)
            .enumerate()
            .map(|(nth, source)| (raised >> nth & 1) << source)
            .sum()
    }

    fn take(&mut self, sources: u64) -> u64 {
        // One poll is cheaper than several reads that find nothing.
        let likely = if sources.is_power_of_two() { sources } else { self.raised(sources) };
        let mut taken = 0;
        for source in self.connected_among(likely) {
            let count @ 1.. = self.sources[source].signal.take_count() else { continue };
            let is_live = self.message(source).is_some();
            let Source { irqfd, taken: total, .. } = &mut self.sources[source];
            *total += u64::from(is_live || irqfd.is_none());
            irqfd.iter_mut().filter(|_| is_live).for_each(Irqfd::count_relay);
            taken |= match self.delay_line.as_mut().zip((self.name_of)(source)) {
                Some((line, name)) => line.admit(source, name, count),
                None => 1 << source,
            };
        }
        let released = self.delay_line.as_mut().map_or(0, DelayLine::release);
        taken | set_of(self.connected_among(released))
    }

    fn notify(&self, step: fn(observer::Source) -> Step, sources: u64) {
        members(sources).filter_map(self.name_of).for_each(|it| self.observers.notify(step(it)));
    }

    /// Those of `sources` that are connected.
    fn connected_among(&self, sources: u64) -> impl Iterator<Item = usize> + use<> {
        let count = self.sources.len();
        members(sources).take_while(move |&source| source < count)
    }
}

fn members(set: u64) -> impl Iterator<Item = usize> {
    let without_lowest = std::iter::successors(Some(set), |left| Some(left & left.wrapping_sub(1)));
    without_lowest.take_while(|&left| left != 0).map(|left| left.trailing_zeros() as usize)
}

fn set_of(members: impl Iterator<Item = usize>) -> u64 {
    members.map(|member| 1 << member).sum()
}

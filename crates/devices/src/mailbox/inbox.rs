//! The receiving half: from the peer's eventfds to the guest's MSI-X.
//!
//! Sets of events are bits: [`Event::index`] for the peer's, and [`LINK_CHANGE`].

use std::sync::Arc;

use tandem_link::{CHANNELS, EVENTS, End, Event, Signal};

use super::{Mode, Step, Tracer, VectorState};
use crate::host::{Doing, Host, Msi, Result};
use crate::pci::{Control, Gate, MsixTable};
use crate::shortcut::Irqfd;

pub(super) const LINK_CHANGE: u64 = 1 << EVENTS;
pub(super) const EVERYTHING: u64 = 2 * LINK_CHANGE - 1;

const ENABLE_CHANNELS: u32 = 0xff;
const ENABLE_LINK: u32 = 1 << 31;

pub(super) fn bit(event: Event) -> u64 {
    1 << event.index()
}

/// One kind of event on every channel.
pub(super) fn every(kind: fn(usize) -> Event) -> u64 {
    (0..CHANNELS).map(|channel| bit(kind(channel))).sum()
}

/// As a status register shows `events`: a bit for each channel that has one of this kind.
pub(super) fn by_channel(kind: fn(usize) -> Event, events: u64) -> u32 {
    (0..CHANNELS).filter(|&channel| events & bit(kind(channel)) != 0).map(|n| 1 << n).sum()
}

fn indices(events: u64) -> impl Iterator<Item = usize> {
    let without_lowest =
        std::iter::successors(Some(events & EVERYTHING), |left| Some(left & left.wrapping_sub(1)));
    without_lowest.take_while(|&left| left != 0).map(|left| left.trailing_zeros() as usize)
}

fn set(indices: impl Iterator<Item = usize>) -> u64 {
    indices.map(|index| 1 << index).sum()
}

enum Path {
    /// The VMM takes each signal.
    ThroughVmm {
        /// Shown in the status registers.
        status: u64,
        /// No interrupt has been sent for these yet.
        owed: u64,
    },
    /// An event waits in its eventfd while it is not live.
    Direct(Vec<Irqfd>),
}

pub(super) struct Inbox {
    host: Arc<dyn Host>,
    /// By event index, with the link change last.
    signals: Vec<Arc<Signal>>,
    msix: MsixTable,
    /// The IEN register.
    enable: u32,
    /// What the guest sees of the mode. It is independent of the path, so that tracing is unseen.
    shares_vector: bool,
    path: Path,
    tracer: Option<Tracer>,
    /// The peer's events that this process took from their eventfds.
    pub(super) received: u64,
}

impl Inbox {
    pub(super) fn new(
        host: Arc<dyn Host>,
        end: &End,
        mode: Mode,
        tracer: Option<Tracer>,
    ) -> Result<Self> {
        let mut signals: Vec<_> = Event::all().map(|event| end.incoming(event).clone()).collect();
        signals.push(Arc::new(Signal::new().doing("create an eventfd")?));
        let shares_vector = mode == Mode::Simple;
        let path = if shares_vector || tracer.is_some() {
            Path::ThroughVmm { status: 0, owed: 0 }
        } else {
            Path::Direct(signals.iter().map(|signal| Irqfd::new(&*host, signal.clone())).collect())
        };
        let (msix, enable) =
            (MsixTable::new(mode.vectors()), if shares_vector { 0 } else { ENABLE_CHANNELS });
        Ok(Self { host, signals, msix, enable, shares_vector, path, tracer, received: 0 })
    }

    /// Whether the event loop must call [`Self::collect`].
    pub(super) fn needs_watching(&self) -> bool {
        matches!(self.path, Path::ThroughVmm { .. })
    }

    pub(super) fn enable(&self) -> u32 {
        self.enable
    }

    pub(super) fn set_enable(&mut self, value: u32) -> Result {
        self.change_masks(|inbox| inbox.enable = value & (ENABLE_CHANNELS | ENABLE_LINK))
    }

    pub(super) fn control(&self) -> Control {
        self.msix.control
    }

    pub(super) fn change_msix(&mut self, change: impl FnOnce(&mut MsixTable)) -> Result {
        self.change_masks(|inbox| change(&mut inbox.msix))
    }

    pub(super) fn read_msix(&mut self, offset: u64, data: &mut [u8]) {
        let pending = if MsixTable::shows_pending(offset) { self.pending() } else { 0 };
        self.msix.read(offset, data, pending);
    }

    pub(super) fn vector_states(&mut self) -> Vec<VectorState> {
        let (held, pending) = (self.held(), self.pending());
        let [held, live] = [held, self.live()].map(|events| self.vectors_of(events));
        let state = |(vector, (Msi { address, data }, masked)): (usize, _)| {
            let [pending, held, live] = [pending, held, live].map(|set| set >> vector & 1 != 0);
            VectorState { address, data, masked, pending, held, live }
        };
        self.msix.entries().enumerate().map(state).collect()
    }

    pub(super) fn announce_link_change(&mut self) {
        // Nobody else holds this eventfd, so raising it cannot block.
        self.signals[EVENTS].raise();
        self.collect(LINK_CHANGE);
    }

    /// On the path through the VMM, takes the signals among `events` and interrupts for them.
    pub(super) fn collect(&mut self, events: u64) {
        let taken = if self.needs_watching() { self.take(events) } else { 0 };
        if let (Path::ThroughVmm { status, owed }, 1..) = (&mut self.path, taken) {
            *status |= taken;
            *owed |= taken;
            self.pay_debts();
            self.trace(Step::Hold, taken & self.owed());
        }
    }

    /// Those of `events` that the status registers show.
    pub(super) fn waiting(&mut self, events: u64) -> u64 {
        self.collect(events);
        match &self.path {
            Path::ThroughVmm { status, .. } => status & events,
            Path::Direct(_) => self.raised(events & !self.live()),
        }
    }

    /// As [`Self::waiting`], and they wait no longer.
    pub(super) fn consume(&mut self, events: u64) -> u64 {
        if !self.needs_watching() {
            // The eventfds of live events are the kernel's to read.
            return self.take(events & !self.live());
        }
        let waiting = self.waiting(events);
        self.clear_status(events);
        waiting
    }

    /// Does nothing in the modes where an ACK may never reach the VMM.
    pub(super) fn acknowledge(&mut self, channel: usize) {
        if self.shares_vector {
            self.clear_status(bit(Event::Data(channel)));
        }
    }

    fn clear_status(&mut self, events: u64) {
        self.trace(Step::Poll, events & self.owed());
        if let Path::ThroughVmm { status, owed } = &mut self.path {
            *status &= !events;
            *owed &= !events;
        }
    }

    fn change_masks(&mut self, change: impl FnOnce(&mut Self)) -> Result {
        // Signals that came before the change fall under the old masks.
        self.collect(EVERYTHING);
        change(self);
        let live = self.live();
        if let Path::Direct(irqfds) = &mut self.path {
            for (vector, irqfd) in irqfds.iter_mut().enumerate() {
                irqfd.update(
                    &*self.host,
                    self.msix.gate(vector).msi().filter(|_| live >> vector & 1 != 0),
                )?;
            }
        }
        self.pay_debts();
        Ok(())
    }

    fn pay_debts(&mut self) {
        let due = self.live_among(self.owed());
        self.trace(Step::Deliver, due);
        if let Path::ThroughVmm { status, owed } = &mut self.path {
            *owed &= !due;
            // With a vector of its own, an event that is delivered needs no status.
            *status &= if self.shares_vector { EVERYTHING } else { !due };
        }
        let messages =
            indices(self.vectors_of(due)).filter_map(|vector| self.msix.gate(vector).msi());
        messages.for_each(|msi| self.host.send(msi));
    }

    fn owed(&self) -> u64 {
        if let Path::ThroughVmm { owed, .. } = self.path { owed } else { 0 }
    }

    /// The events that will interrupt when they go live.
    fn held(&mut self) -> u64 {
        let waiting = self.waiting(EVERYTHING);
        if self.needs_watching() { self.owed() } else { waiting }
    }

    /// By vector: what only an MSI-X mask holds back.
    fn pending(&mut self) -> u64 {
        let held = self.held();
        let masked = |&vector: &usize| self.msix.gate(vector) == Gate::Masked;
        let enabled = indices(held).filter(|&event| self.is_enabled(event));
        set(indices(self.vectors_of(set(enabled))).filter(masked))
    }

    /// Whether IEN lets the event through.
    fn is_enabled(&self, event: usize) -> bool {
        self.enable & if event == EVENTS { ENABLE_LINK } else { 1 << (event / 2) } != 0
    }

    fn live(&self) -> u64 {
        self.live_among(EVERYTHING)
    }

    fn live_among(&self, events: u64) -> u64 {
        let is_open =
            |event| self.msix.gate(if self.shares_vector { 0 } else { event }).msi().is_some();
        set(indices(events).filter(|&event| self.is_enabled(event) && is_open(event)))
    }

    fn vectors_of(&self, events: u64) -> u64 {
        if self.shares_vector { events.min(1) } else { events }
    }

    fn raised(&self, events: u64) -> u64 {
        if events == 0 {
            return 0;
        }
        let raised = Signal::raised_among(indices(events).map(|index| &*self.signals[index]));
        indices(events).enumerate().map(|(nth, index)| (raised >> nth & 1) << index).sum()
    }

    fn take(&mut self, events: u64) -> u64 {
        // One poll is cheaper than several reads that find nothing.
        let likely = if events.is_power_of_two() { events } else { self.raised(events) };
        let taken = set(indices(likely).filter(|&index| self.signals[index].take()));
        self.received += u64::from((taken & !LINK_CHANGE).count_ones());
        taken
    }

    fn trace(&self, step: fn(Event) -> Step, events: u64) {
        if let Some(tracer) = &self.tracer {
            indices(events).filter_map(Event::from_index).for_each(|event| tracer(step(event)));
        }
    }
}

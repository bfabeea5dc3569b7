//! The receiving half: from the peer's eventfds to the guest's MSI-X.
//!
//! Sets of events are bits: [`Event::index`] for the peer's, and [`LINK_CHANGE`].

use std::sync::Arc;

use tandem_link::{CHANNELS, EVENTS, End, Event, Signal};

use crate::host::{Doing, Host, Result};
use crate::pci::{Gate, MsixTable};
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
    (0..=EVENTS).filter(move |index| events >> index & 1 != 0)
}

enum Path {
    /// The VMM takes each signal, and interrupts on vector 0.
    ThroughVmm {
        /// Shown in the status registers.
        status: u64,
        /// No interrupt has been sent for these yet.
        owed: u64,
    },
    /// Each event has a vector, and waits in its eventfd while it is not live.
    Direct(Vec<Irqfd>),
}

pub(super) struct Inbox {
    host: Arc<dyn Host>,
    /// By event index, with the link change last.
    signals: Vec<Arc<Signal>>,
    msix: MsixTable,
    /// The IEN register.
    enable: u32,
    path: Path,
    /// The peer's events that this process took from their eventfds.
    pub(super) received: u64,
}

impl Inbox {
    pub(super) fn new(host: Arc<dyn Host>, end: &End, direct: bool) -> Result<Self> {
        let mut signals: Vec<_> = Event::all().map(|event| end.incoming(event).clone()).collect();
        signals.push(Arc::new(Signal::new().doing("create an eventfd")?));
        let (path, enable) = if direct {
            let irqfds = signals.iter().map(|signal| Irqfd::new(&*host, signal.clone()));
            (Path::Direct(irqfds.collect()), ENABLE_CHANNELS)
        } else {
            (Path::ThroughVmm { status: 0, owed: 0 }, 0)
        };
        let msix = MsixTable::new(Self::vectors(direct));
        Ok(Self { host, signals, msix, enable, path, received: 0 })
    }

    pub(super) fn vectors(direct: bool) -> u16 {
        if direct { 17 } else { 1 }
    }

    pub(super) fn enable(&self) -> u32 {
        self.enable
    }

    pub(super) fn set_enable(&mut self, value: u32) -> Result {
        self.change_masks(|inbox| inbox.enable = value & (ENABLE_CHANNELS | ENABLE_LINK))
    }

    pub(super) fn change_msix(&mut self, change: impl FnOnce(&mut MsixTable)) -> Result {
        self.change_masks(|inbox| change(&mut inbox.msix))
    }

    pub(super) fn read_msix(&mut self, offset: u64, data: &mut [u8]) {
        let pending = if MsixTable::shows_pending(offset) { self.pending() } else { 0 };
        self.msix.read(offset, data, pending);
    }

    pub(super) fn announce_link_change(&mut self) {
        // Nobody else holds this eventfd, so raising it cannot block.
        self.signals[EVENTS].raise();
        self.collect(LINK_CHANGE);
    }

    /// On the path through the VMM, takes the signals among `events` and interrupts for them.
    pub(super) fn collect(&mut self, events: u64) {
        if matches!(self.path, Path::Direct(_)) {
            return;
        }
        let taken = self.take(events);
        if let Path::ThroughVmm { status, owed } = &mut self.path {
            *status |= taken;
            *owed |= taken;
        }
        self.pay_debts();
    }

    /// Those of `events` that the status registers show.
    pub(super) fn waiting(&mut self, events: u64) -> u64 {
        self.collect(events);
        match &self.path {
            Path::ThroughVmm { status, .. } => status & events,
            Path::Direct(_) => self.raised(events & !self.attached()),
        }
    }

    /// As [`Self::waiting`], and they wait no longer.
    pub(super) fn consume(&mut self, events: u64) -> u64 {
        match self.path {
            Path::ThroughVmm { .. } => {
                let waiting = self.waiting(events);
                self.clear_status(events);
                waiting
            }
            Path::Direct(_) => self.take(events & !self.attached()),
        }
    }

    /// Has no effect on the direct path, where an ACK may never reach the VMM.
    pub(super) fn clear_status(&mut self, events: u64) {
        if let Path::ThroughVmm { status, owed } = &mut self.path {
            *status &= !events;
            *owed &= !events;
        }
    }

    fn change_masks(&mut self, change: impl FnOnce(&mut Self)) -> Result {
        // Signals that came before the change fall under the old masks.
        self.collect(EVERYTHING);
        change(self);
        let enabled = self.enabled();
        if let Path::Direct(irqfds) = &mut self.path {
            for (vector, irqfd) in irqfds.iter_mut().enumerate() {
                let msi = self.msix.gate(vector).msi().filter(|_| enabled >> vector & 1 != 0);
                irqfd.update(&*self.host, msi)?;
            }
        }
        self.pay_debts();
        Ok(())
    }

    fn pay_debts(&mut self) {
        let enabled = self.enabled();
        if let (Path::ThroughVmm { owed, .. }, Gate::Open(msi)) =
            (&mut self.path, self.msix.gate(0))
            && *owed & enabled != 0
        {
            *owed &= !enabled;
            self.host.send(msi);
        }
    }

    /// By vector: what only an MSI-X mask holds back.
    fn pending(&mut self) -> u64 {
        self.collect(EVERYTHING);
        let masked = |&vector: &usize| self.msix.gate(vector) == Gate::Masked;
        match self.path {
            Path::ThroughVmm { owed, .. } => u64::from(masked(&0) && owed & self.enabled() != 0),
            Path::Direct(_) => {
                self.raised(indices(self.enabled()).filter(masked).map(|v| 1 << v).sum())
            }
        }
    }

    /// The events that IEN lets through.
    fn enabled(&self) -> u64 {
        let channels = (0..CHANNELS).filter(|channel| self.enable >> channel & 1 != 0);
        let link = if self.enable & ENABLE_LINK != 0 { LINK_CHANGE } else { 0 };
        link | channels.map(|n| bit(Event::Data(n)) | bit(Event::TxDone(n))).sum::<u64>()
    }

    /// The events whose eventfds are the kernel's to read.
    fn attached(&self) -> u64 {
        let Path::Direct(irqfds) = &self.path else { return 0 };
        indices(EVERYTHING).filter(|&index| irqfds[index].is_live()).map(|index| 1 << index).sum()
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
        let taken: u64 = indices(likely).filter(|&i| self.signals[i].take()).map(|i| 1 << i).sum();
        self.received += u64::from((taken & !LINK_CHANGE).count_ones());
        taken
    }
}

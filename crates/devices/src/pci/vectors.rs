//! From a device's eventfds to the guest's MSI-X. A signal interrupts while its source is live, and
//! is held until then. Sets of sources, and of vectors, are bits.

use std::sync::Arc;

use tandem_os::EventFlag;

use super::{Gate, MsixTable};
use crate::host::{Host, Msi, Result};
use crate::shortcut::Irqfd;

pub(crate) const ALL: u64 = u64::MAX;

/// The way that signals take into the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    /// As irqfds. A held signal waits in its eventfd.
    Direct,
    /// Through the VMM: call [`Vectors::collect`] for each that is raised.
    Relayed,
}

/// What becomes of a relayed signal.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Held,
    Delivered,
    /// While it was held.
    Consumed,
}

/// Is told a source's number before its fate takes effect.
pub(crate) type Witness = Box<dyn Fn(Fate, usize) + Send>;

struct Source {
    signal: Arc<EventFlag>,
    irqfd: Option<Irqfd>,
    /// How often this process has taken the signal.
    taken: u64,
}

/// Each source has the vector of its number, unless the table has only one for all.
pub(crate) struct Vectors {
    host: Arc<dyn Host>,
    way: Way,
    msix: MsixTable,
    sources: Vec<Source>,
    /// Those that the device's own mask lets through.
    enabled: u64,
    /// Relayed, and no interrupt has been sent for them yet.
    owed: u64,
    /// Relayed, whether or not they were delivered, and not consumed since.
    unconsumed: u64,
    pub(crate) witness: Option<Witness>,
}

impl Vectors {
    pub(crate) fn new(host: Arc<dyn Host>, count: u16, way: Way) -> Self {
        let (msix, sources) = (MsixTable::new(count), Vec::new());
        Self { host, way, msix, sources, enabled: ALL, owed: 0, unconsumed: 0, witness: None }
    }

    /// Adds the next source, of at most 64.
    pub(crate) fn connect(&mut self, signal: Arc<EventFlag>) -> Result {
        let irqfd = (self.way == Way::Direct).then(|| Irqfd::new(&*self.host, signal.clone()));
        self.sources.push(Source { signal, irqfd, taken: 0 });
        self.rewire()
    }

    pub(crate) fn connected(&self) -> usize {
        self.sources.len()
    }

    pub(crate) fn way(&self) -> Way {
        self.way
    }

    pub(crate) fn msix(&self) -> &MsixTable {
        &self.msix
    }

    /// The signals of `sources` that have passed through this process.
    pub(crate) fn count_taken(&self, sources: u64) -> u64 {
        self.each(sources).map(|source| self.sources[source].taken).sum()
    }

    /// Takes the relayed signals among `sources`, and interrupts for them or holds them.
    pub(crate) fn collect(&mut self, sources: u64) {
        let taken = if self.way == Way::Relayed { self.take(sources) } else { 0 };
        self.owed |= taken;
        self.unconsumed |= taken;
        self.deliver();
        self.tell(Fate::Held, taken & self.owed);
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(&mut MsixTable)) -> Result {
        self.change_masks(|vectors| change(&mut vectors.msix))
    }

    pub(crate) fn set_enabled(&mut self, sources: u64) -> Result {
        self.change_masks(|vectors| vectors.enabled = sources)
    }

    /// A read of the MSI-X BAR.
    pub(crate) fn read(&mut self, offset: u64, data: &mut [u8]) {
        let pending = if MsixTable::shows_pending(offset) { self.pending() } else { 0 };
        self.msix.read(offset, data, pending);
    }

    /// The vectors for which only an MSI-X mask holds a signal back.
    pub(crate) fn pending(&mut self) -> u64 {
        let held = self.held(self.enabled);
        let masked = |&source: &usize| self.gate(source) == Gate::Masked;
        self.vectors_of(set_of(self.each(held).filter(masked)))
    }

    /// Those of `sources` that will interrupt when they go live.
    pub(crate) fn held(&mut self, sources: u64) -> u64 {
        self.collect(sources);
        match self.way {
            Way::Direct => self.raised(sources & !self.live(sources)),
            Way::Relayed => sources & self.owed,
        }
    }

    /// Those of `sources` that were relayed, and not consumed since.
    pub(crate) fn unconsumed(&mut self, sources: u64) -> u64 {
        self.collect(sources);
        sources & self.unconsumed
    }

    /// Returns those of `sources` that were held. They will not interrupt.
    pub(crate) fn consume(&mut self, sources: u64) -> u64 {
        if self.way == Way::Direct {
            // The eventfds of live sources are the kernel's to read.
            return self.take(sources & !self.live(sources));
        }
        let held = sources & self.owed;
        self.tell(Fate::Consumed, held);
        self.owed &= !sources;
        self.unconsumed &= !sources;
        held
    }

    /// Those of `sources` that would interrupt now.
    pub(crate) fn live(&self, sources: u64) -> u64 {
        set_of(self.each(sources).filter(|&source| self.message(source).is_some()))
    }

    pub(crate) fn vectors_of(&self, sources: u64) -> u64 {
        if self.msix.len() == 1 { sources.min(1) } else { sources }
    }

    fn change_masks(&mut self, change: impl FnOnce(&mut Self)) -> Result {
        // Signals that came before the change fall under the old masks.
        self.collect(ALL);
        change(self);
        self.deliver();
        self.rewire()
    }

    fn rewire(&mut self) -> Result {
        for source in self.each(ALL) {
            let message = self.message(source);
            if let Some(irqfd) = &mut self.sources[source].irqfd {
                irqfd.update(&*self.host, message)?;
            }
        }
        Ok(())
    }

    /// Sources that share a vector get one interrupt between them.
    fn deliver(&mut self) {
        let due = self.live(self.owed);
        self.tell(Fate::Delivered, due);
        self.owed &= !due;
        let messages = members(self.vectors_of(due)).filter_map(|it| self.msix.gate(it).msi());
        messages.for_each(|msi| self.host.send(msi));
    }

    fn gate(&self, source: usize) -> Gate {
        self.msix.gate(if self.msix.len() == 1 { 0 } else { source })
    }

    /// `None` unless the source is live.
    fn message(&self, source: usize) -> Option<Msi> {
        self.gate(source).msi().filter(|_| self.enabled >> source & 1 != 0)
    }

    fn raised(&self, sources: u64) -> u64 {
        if sources == 0 {
            return 0;
        }
        let raised =
            EventFlag::raised_among(self.each(sources).map(|it| &*self.sources[it].signal));
        self.each(sources).enumerate().map(|(nth, source)| (raised >> nth & 1) << source).sum()
    }

    fn take(&mut self, sources: u64) -> u64 {
        // One poll is cheaper than several reads that find nothing.
        let likely = if sources.is_power_of_two() { sources } else { self.raised(sources) };
        let taken = set_of(self.each(likely).filter(|&it| self.sources[it].signal.take()));
        members(taken).for_each(|source| self.sources[source].taken += 1);
        taken
    }

    fn tell(&self, fate: Fate, sources: u64) {
        if let Some(witness) = &self.witness {
            members(sources).for_each(|source| witness(fate, source));
        }
    }

    /// Those of `sources` that are connected.
    fn each(&self, sources: u64) -> impl Iterator<Item = usize> + use<> {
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

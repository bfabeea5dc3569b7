//! MSI-X for a device whose every vector has an eventfd of its own, and no mask but MSI-X's.

use std::sync::Arc;

use tandem_link::Signal;

use super::{Gate, MsixTable};
use crate::host::{Host, Result};
use crate::shortcut::Irqfd;

pub(crate) struct Vectors {
    host: Arc<dyn Host>,
    msix: MsixTable,
    /// Whether signals go in as irqfds. If not, call [`Self::relay`] for each that is raised.
    is_direct: bool,
    /// By vector, as far as they are known.
    sources: Vec<(Arc<Signal>, Irqfd)>,
    /// By vector: relayed signals that wait for it to go live.
    held: u64,
    /// The signals that were relayed.
    pub(crate) relayed: u64,
}

impl Vectors {
    pub(crate) fn new(host: Arc<dyn Host>, count: u16, is_direct: bool) -> Self {
        Self {
            host,
            msix: MsixTable::new(count),
            is_direct,
            sources: Vec::new(),
            held: 0,
            relayed: 0,
        }
    }

    /// How many vectors have their signal.
    pub(crate) fn connected(&self) -> usize {
        self.sources.len()
    }

    /// Gives the next vector its signal.
    pub(crate) fn connect(&mut self, signal: Arc<Signal>) -> Result {
        self.sources.push((signal.clone(), Irqfd::new(&*self.host, signal)));
        self.change(|_| {})
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(&mut MsixTable)) -> Result {
        // Signals that came before the change fall under the old masks.
        self.relay_all();
        change(&mut self.msix);
        for (vector, (_, irqfd)) in self.sources.iter_mut().enumerate().filter(|_| self.is_direct) {
            irqfd.update(&*self.host, self.msix.gate(vector).msi())?;
        }
        (0..self.sources.len()).for_each(|vector| self.release(vector));
        Ok(())
    }

    pub(crate) fn read(&mut self, offset: u64, data: &mut [u8]) {
        let pending = if MsixTable::shows_pending(offset) { self.pending() } else { 0 };
        self.msix.read(offset, data, pending);
    }

    /// Takes the signal of `vector`, and interrupts for it or holds it.
    pub(crate) fn relay(&mut self, vector: usize) {
        if self.sources[vector].0.take() {
            self.relayed += 1;
            self.held |= 1 << vector;
            self.release(vector);
        }
    }

    fn release(&mut self, vector: usize) {
        if let Some(msi) = self.msix.gate(vector).msi().filter(|_| self.held >> vector & 1 != 0) {
            self.held &= !(1 << vector);
            self.host.send(msi);
        }
    }

    fn raised(&self) -> u64 {
        Signal::raised_among(self.sources.iter().map(|(signal, _)| &**signal))
    }

    fn relay_all(&mut self) {
        let raised = if self.is_direct { 0 } else { self.raised() };
        (0..self.sources.len())
            .filter(|vector| raised >> vector & 1 != 0)
            .for_each(|it| self.relay(it));
    }

    fn pending(&mut self) -> u64 {
        self.relay_all();
        let masked =
            (0..self.sources.len()).filter(|&vector| self.msix.gate(vector) == Gate::Masked);
        (self.held | self.raised()) & masked.map(|vector| 1 << vector).sum::<u64>()
    }
}

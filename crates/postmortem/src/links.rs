//! What waits at one end of a link, in words.

use tandem_devices::ivshmem::Ivshmem;
use tandem_devices::mailbox::{Mailbox, MailboxRegisters};
use tandem_devices::observer::Source;
use tandem_devices::pci::{Control, VectorState};
use tandem_link::{CHANNELS, Event};
use tandem_machine::VcpuView;

/// A mailbox or an ivshmem device at one moment.
pub struct LinkView {
    /// `None` for ivshmem.
    pub registers: Option<MailboxRegisters>,
    /// What lets the whole function interrupt.
    pub control: Control,
    /// Its MSI-X table.
    pub vectors: Vec<VectorState>,
    /// Whether anybody else is on the link.
    pub has_peer: bool,
}

/// A signal that cannot interrupt.
pub struct Held {
    /// What it is.
    pub source: Source,
    /// Such as "its vector is masked".
    pub why: &'static str,
}

impl LinkView {
    /// Looking takes no event.
    pub fn of_mailbox(mailbox: &Mailbox) -> Self {
        let state = mailbox.inspect();
        let (bus_master, msix_enabled) = (state.bus_master, state.msix_enabled);
        let function_masked = state.function_masked;
        Self {
            control: Control { bus_master, msix_enabled, function_masked, ..Control::default() },
            vectors: state.vectors,
            has_peer: state.registers.link & 1 != 0,
            registers: Some(state.registers),
        }
    }

    /// Looking takes no event.
    pub fn of_ivshmem(device: &Ivshmem) -> Self {
        let (control, vectors) = device.inspect();
        Self { registers: None, control, vectors, has_peer: !device.stats().peers.is_empty() }
    }

    /// Each signal that is held.
    pub fn held(&self) -> Vec<Held> {
        let held = |source| Some(Held { source, why: self.obstacle(source)? });
        self.unconsumed().into_iter().filter_map(held).collect()
    }

    /// A sentence for each signal that has come and that the guest has not dealt with. The registers
    /// do not show one that has interrupted on its own vector, so an observer names those `unacknowledged`.
    pub fn waiting(&self, vcpus: &[Option<VcpuView>], unacknowledged: &[Source]) -> Vec<String> {
        let describe = |source| match self.obstacle(source) {
            Some(why) => format!("{source} is held: {why}"),
            None => format!("{source} has been delivered, and the guest has not acknowledged it"),
        };
        let shown = self.unconsumed();
        let hidden =
            unacknowledged.iter().filter(|it| !shown.contains(it) && self.obstacle(**it).is_none());
        let mut lines = Vec::from_iter(shown.iter().chain(hidden).copied().map(describe));
        for (number, vector) in self.vectors.iter().enumerate().filter(|it| it.1.live) {
            let what = match (&self.registers, Event::from_index(number)) {
                (None, _) => Source::Vector(number).to_string(),
                (Some(_), _) if self.vectors.len() == 1 => "its interrupt".into(),
                (Some(_), Some(event)) => Source::Event(event).to_string(),
                (Some(_), None) => continue,
            };
            lines.extend(undelivered(vector, vcpus).map(|why| format!("{what} waits in {why}")));
        }
        lines
    }

    /// The signals that the status registers or the pending bits show.
    fn unconsumed(&self) -> Vec<Source> {
        let Some(MailboxRegisters { istatus, txdone, .. }) = self.registers else {
            let held = self.vectors.iter().enumerate().filter(|it| it.1.held);
            return held.map(|(number, _)| Source::Vector(number)).collect();
        };
        let events = (0..CHANNELS)
            .flat_map(|it| [(Event::Data(it), istatus >> it), (Event::TxDone(it), txdone >> it)]);
        events.filter(|(_, bits)| bits & 1 != 0).map(|(event, _)| Source::Event(event)).collect()
    }

    fn obstacle(&self, source: Source) -> Option<&'static str> {
        let (vector, is_enabled) = match (source, &self.registers) {
            (
                Source::Event(event @ (Event::Data(channel) | Event::TxDone(channel))),
                Some(registers),
            ) => (event.index().min(self.vectors.len() - 1), registers.ien >> channel & 1 != 0),
            (Source::Vector(vector), _) => (vector, true),
            (Source::Event(_), None) => return None,
        };
        let obstacles = [
            (!self.control.msix_enabled, "MSI-X is not enabled"),
            (!self.control.bus_master, "bus mastering is off"),
            (self.control.function_masked, "the function is masked"),
            (self.vectors[vector].masked, "its vector is masked"),
            (!is_enabled, "its bit in IEN is clear"),
        ];
        obstacles.into_iter().find(|it| it.0).map(|it| it.1)
    }
}

/// If a local APIC has `vector`'s interrupt and cannot deliver it, says which and why.
fn undelivered(vector: &VectorState, vcpus: &[Option<VcpuView>]) -> Option<String> {
    let number = vector.data.to_le_bytes()[0];
    vcpus.iter().enumerate().find_map(|(index, view)| {
        let view = view.as_ref().filter(|it| it.requested.contains(&number))?;
        // An interrupt in service keeps out those of its own priority class and below.
        match view.in_service.last().filter(|&it| it >> 4 >= number >> 4) {
            Some(earlier) => {
                Some(format!("vCPU {index}: the handler of vector {earlier:#x} has written no EOI"))
            }
            None if !view.registers.has_interrupts_on() => {
                Some(format!("vCPU {index}: interrupts are off"))
            }
            None => None,
        }
    })
}

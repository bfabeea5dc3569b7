//! Where a processor was, and what waited on its links, when it stopped.

use tandem_machine::{Boot, VcpuView};
use tandem_postmortem::describe_vcpus;
use tandem_spec::Outcome;

use crate::guest::diagnostics::{Diagnostics, are_halted};
use crate::guest::links::link_id;
use crate::guest::rendezvous::Rendezvous;

struct EndState {
    name: String,
    /// The link and the side.
    end: (u64, u16),
    is_mailbox: bool,
    has_peer: bool,
    waiting: Vec<String>,
}

/// A processor at the moment of its end. Taking this reads no file, so it is quick.
pub(super) struct LastState {
    pub(super) vcpus: Vec<Option<VcpuView>>,
    ends: Vec<EndState>,
}

impl LastState {
    pub(super) fn take(diagnostics: &Diagnostics, boot: &Boot) -> Self {
        let (vcpus, mut ends) = (boot.vcpus(), Vec::new());
        for (link, view) in diagnostics.link_views(boot) {
            let waiting = view.waiting(&vcpus, &link.unacknowledged());
            let (is_mailbox, has_peer) = (view.registers.is_some(), view.has_peer);
            let end = (link_id(&link.memory), link.side);
            ends.push(EndState { name: link.name.clone(), end, is_mailbox, has_peer, waiting });
        }
        Self { vcpus, ends }
    }

    /// The ends at which the processor is halted and nothing waits.
    pub(super) fn idle_ends(&self) -> Vec<(u64, u16)> {
        self.ends
            .iter()
            .filter(|it| are_halted(&self.vcpus) && it.waiting.is_empty())
            .map(|it| it.end)
            .collect()
    }

    pub(super) fn describe(
        &self,
        diagnostics: &Diagnostics,
        boot: &Boot,
        outcome: &Outcome,
        rendezvous: &Rendezvous,
    ) -> Vec<String> {
        let crashed = boot.crashed_vcpu().map(|vcpu| (vcpu, outcome));
        let mut lines = describe_vcpus(&diagnostics.image, &boot.memory(), &self.vcpus, crashed);
        for EndState { name, end: (link, side), is_mailbox, has_peer, waiting } in &self.ends {
            lines.extend(waiting.iter().map(|what| format!("{name}: {what}")));
            let state = match () {
                () if *is_mailbox
                    && are_halted(&self.vcpus)
                    && waiting.is_empty()
                    && rendezvous.was_idle((*link, side ^ 1)) =>
                {
                    "both ends are halted and no event is waiting"
                }
                () if !has_peer => "no peer is attached",
                () if waiting.is_empty() => "no event is waiting at this end",
                () => continue,
            };
            lines.push(format!("{name}: {state}"));
        }
        lines
    }
}

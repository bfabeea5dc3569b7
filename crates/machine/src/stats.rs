//! A guest's counters.

use serde::Serialize;
use tandem_devices::ivshmem::IvshmemStats;
use tandem_devices::mailbox::MailboxStats;

use crate::assembly::Watched;
use crate::run::Counters;
use crate::{MemoryStats, memory};

/// A guest's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Memory accesses that left the host's kernel for the VMM.
    pub mmio_exits: u64,
    /// Port accesses that did; the console's are among them.
    pub port_exits: u64,
    /// Times that the VMM's event loop woke up.
    pub event_loop_wakeups: u64,
    /// One for each link, in their order.
    pub mailboxes: Vec<MailboxStats>,
    /// One for each ivshmem device, in their order.
    pub ivshmem: Vec<IvshmemStats>,
    /// The guest's RAM on the host.
    pub memory: MemoryStats,
}

impl Stats {
    pub(crate) fn gather(counters: &Counters, parts: &Watched) -> Self {
        let (resident_bytes, swapped_bytes) = memory::usage(&parts.ram);
        Self {
            mmio_exits: counters.mmio_exits.get(),
            port_exits: counters.port_exits.get(),
            event_loop_wakeups: counters.event_loop_wakeups.get(),
            mailboxes: parts.mailboxes.iter().map(|it| it.stats()).collect(),
            ivshmem: parts.ivshmem.iter().map(|it| it.stats()).collect(),
            memory: MemoryStats {
                resident_bytes,
                swapped_bytes,
                reported_free_bytes: parts.balloon.as_ref().map_or(0, |it| it.reported()),
                page_faults: parts.faults.as_ref().and_then(|it| it.read()),
            },
        }
    }
}

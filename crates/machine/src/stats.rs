//! A guest's counters.

use serde::Serialize;
use tandem_devices::ivshmem::IvshmemStats;
use tandem_devices::mailbox::MailboxStats;
use tandem_devices::unanswered::Unanswered;

use crate::devices::DeviceHandles;
use crate::memory::{FaultClock, MemoryStats};
use crate::status::Counters;

/// A guest's counters. Those of events go on across restarts; the rest describes the last boot.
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
    /// How often the guest has booted: 1, and one more for each restart.
    pub boots: u64,
    /// The last eight places where the guest looked for a device and found none, the latest first.
    /// What Linux probes before it can take a command is left out from then on.
    pub unanswered: Vec<Unanswered>,
}

impl Stats {
    /// Leaves the resident and the swapped bytes at zero.
    pub(crate) fn gather(
        counters: &Counters,
        devices: &DeviceHandles,
        faults: Option<&FaultClock>,
    ) -> Self {
        Self {
            mmio_exits: counters.mmio_exits.get(),
            port_exits: counters.port_exits.get(),
            event_loop_wakeups: counters.event_loop_wakeups.get(),
            mailboxes: devices.mailboxes.iter().map(|it| it.stats()).collect(),
            ivshmem: devices.ivshmem.iter().map(|it| it.stats()).collect(),
            memory: MemoryStats {
                reported_free_bytes: devices.balloon.as_ref().map_or(0, |it| it.reported()),
                page_faults: faults.and_then(FaultClock::read),
                ..MemoryStats::default()
            },
            boots: 1,
            unanswered: devices.board.vcpu_devices.bus.unanswered(),
        }
    }

    /// Adds the counts of the boots before this one.
    #[doc(hidden)]
    #[must_use]
    pub fn after(mut self, earlier: &Self) -> Self {
        self.mmio_exits += earlier.mmio_exits;
        self.port_exits += earlier.port_exits;
        self.event_loop_wakeups += earlier.event_loop_wakeups;
        for (now, earlier) in self.mailboxes.iter_mut().zip(&earlier.mailboxes) {
            now.signals_sent_by_vmm += earlier.signals_sent_by_vmm;
            now.signals_received_by_vmm += earlier.signals_received_by_vmm;
        }
        for (now, earlier) in self.ivshmem.iter_mut().zip(&earlier.ivshmem) {
            now.signals_sent_by_vmm += earlier.signals_sent_by_vmm;
            now.signals_received_by_vmm += earlier.signals_received_by_vmm;
        }
        self.memory.reported_free_bytes += earlier.memory.reported_free_bytes;
        if let Some(earlier) = &earlier.memory.page_faults {
            self.memory.page_faults.get_or_insert_default().merge(earlier);
        }
        self.boots += earlier.boots;
        self
    }
}

//! A mailbox as a debugger sees it.

use serde::Serialize;
use tandem_spec::Mode;

/// What a mailbox's registers would read as. Looking consumes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MailboxRegisters {
    /// CFG.
    pub cfg: u32,
    /// ISTATUS.
    pub istatus: u32,
    /// IEN.
    pub ien: u32,
    /// LINK.
    pub link: u32,
    /// TXDONE.
    pub txdone: u32,
    /// By channel, what DATA reads as: the peer's last word.
    pub data: Vec<u32>,
    /// By channel, this side's last word.
    pub sent: Vec<u32>,
}

/// One MSI-X vector of a mailbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VectorState {
    /// The message's address, which names the CPU.
    pub address: u64,
    /// The message's data, which names the CPU's vector.
    pub data: u32,
    /// The vector's own mask bit.
    pub masked: bool,
    /// Its pending bit.
    pub pending: bool,
    /// Whether an event for it is held.
    pub held: bool,
    /// Whether an event for it would interrupt now.
    pub live: bool,
}

/// All that decides whether a mailbox interrupts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MailboxState {
    /// BAR 0.
    pub registers: MailboxRegisters,
    /// The command register's bus master bit.
    pub bus_master: bool,
    /// MSI-X's enable bit.
    pub msix_enabled: bool,
    /// MSI-X's function mask.
    pub function_masked: bool,
    /// One in [`Mode::Simple`], else 17.
    pub vectors: Vec<VectorState>,
}

/// The counters of one mailbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MailboxStats {
    /// This end's mode.
    pub mode: Mode,
    /// This end's side, 0 or 1.
    pub side: usize,
    /// The size of the shared memory in bytes.
    pub shm_bytes: u64,
    /// Whether a peer is attached.
    pub peer_attached: bool,
    /// How many times one has attached.
    pub peer_attachments: u64,
    /// Events that went out through the VMM, not through an ioeventfd.
    pub signals_sent_by_vmm: u64,
    /// Events that came in through the VMM, not through an irqfd.
    pub signals_received_by_vmm: u64,
    /// In [`Mode::Both`], the channels whose DATA register exits to the VMM because it has
    /// carried a word other than 1.
    pub channels_on_exit_path: Vec<usize>,
}

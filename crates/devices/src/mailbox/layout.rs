//! The mailbox's PCI identity and register map. guest/include/tandem_regs.h has them for C.

use tandem_link::{CHANNELS, Event};
use tandem_spec::Mode;

use crate::pci::{self, Bar, BarKind, Description, MsixTable};

pub(super) const REGISTER_BAR: usize = 0;
/// The MSI-X table. ivshmem has it in the same BAR.
pub const MSIX_BAR: usize = 1;
pub(super) const MEMORY_BAR: usize = 2;
/// The doorbells as I/O ports.
pub const PORT_DOORBELL_BAR: usize = 4;
/// The doorbells in memory, and the link's words.
pub const DOORBELL_BAR: usize = 5;

/// The value that the ioeventfds on DATA and ACK match. A write of any other exits to the VMM.
pub const PLAIN_WORD: u32 = 1;

/// Where the page of the link's words lies in BAR 5, after the page of the doorbells.
pub const WORD_PAGE: u64 = 4096;

const FIRST_CHANNEL: u64 = 0x20;
const CHANNEL_STRIDE: u64 = 0x20;

/// `simple` has one MSI-X vector for all events. The other modes have one for each.
pub(super) fn vector_count(mode: Mode) -> u16 {
    if mode == Mode::Simple { 1 } else { 17 }
}

pub(super) fn description(shm_size: u64, vectors: u16) -> Description {
    let bar = |index, kind, size| Bar { index, kind, size };
    Description {
        id: (0x1af4, 0x1111),
        subsystem: pci::SUBSYSTEM,
        class: 0x0780,
        revision: 0,
        bars: vec![
            bar(REGISTER_BAR, BarKind::Memory32, 1024),
            bar(MSIX_BAR, BarKind::Memory32, MsixTable::BAR_SIZE),
            bar(MEMORY_BAR, BarKind::Memory64, shm_size),
            bar(PORT_DOORBELL_BAR, BarKind::Ports, 64),
            bar(DOORBELL_BAR, BarKind::Memory32, 2 * WORD_PAGE),
        ],
        msix: Some((1, vectors)),
        ..Description::default()
    }
}

/// A register of BAR 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Register {
    Config,
    Status,
    Enable,
    Link,
    TxDone,
    Data(usize),
    Ack(usize),
}

impl Register {
    pub(super) fn at(offset: u64) -> Option<Self> {
        let Some(within) = offset.checked_sub(FIRST_CHANNEL) else {
            return match offset {
                0x00 => Some(Self::Config),
                0x04 => Some(Self::Status),
                0x08 => Some(Self::Enable),
                0x0c => Some(Self::Link),
                0x10 => Some(Self::TxDone),
                _ => None,
            };
        };
        let channel = usize::try_from(within / CHANNEL_STRIDE).ok().filter(|&n| n < CHANNELS)?;
        match within % CHANNEL_STRIDE {
            0 => Some(Self::Data(channel)),
            4 => Some(Self::Ack(channel)),
            _ => None,
        }
    }
}

/// The offset in BAR 0 of the register that signals `event`.
pub(super) fn register_for(event: Event) -> u64 {
    match event {
        Event::Data(channel) => FIRST_CHANNEL + CHANNEL_STRIDE * channel as u64,
        Event::TxDone(channel) => register_for(Event::Data(channel)) + 4,
    }
}

/// The offset in BARs 4 and 5 of the doorbell that signals `event`.
pub(super) fn doorbell_for(event: Event) -> u64 {
    4 * event.index() as u64
}

/// The side and the channel of the word at `offset` in BAR 5.
pub(super) fn word_at(offset: u64) -> Option<(usize, usize)> {
    let index = usize::try_from(offset.checked_sub(WORD_PAGE)? / 4).ok()?;
    (index < 2 * CHANNELS).then_some((index / CHANNELS, index % CHANNELS))
}

pub(super) fn doorbell_at(offset: u64) -> Option<Event> {
    Event::from_index(usize::try_from(offset / 4).ok()?)
}

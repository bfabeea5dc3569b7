//! What the ACPI tables and the MP table have in common.

use tandem_devices::pci::Windows;

/// What the tables describe.
pub(super) struct Inventory<'a> {
    pub(super) cpus: u8,
    pub(super) serial_ports: usize,
    pub(super) windows: &'a Windows,
    pub(super) slots_with_pin: &'a [u8],
}

/// Tables in the making, which will lie one after another.
pub(super) struct Tables {
    pub(super) start: u64,
    pub(super) bytes: Vec<u8>,
}

impl Tables {
    /// Returns the table's address. The FACS needs the most alignment, 64 bytes.
    pub(super) fn add(&mut self, table: &[u8]) -> u32 {
        self.bytes.resize(self.bytes.len().next_multiple_of(64), 0);
        let address = self.start + self.bytes.len() as u64;
        self.bytes.extend(table);
        u32::try_from(address).unwrap_or(0)
    }
}

/// The byte that makes `bytes` add up to zero.
pub(super) fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte))
}

//! The guest's address map. docs/board.md shows it as a table.

use std::ops::Range;

use tandem_devices::pc::{IOAPIC, PINS};
use tandem_devices::pci::Windows;
use tandem_devices::ram::Ram;
use tandem_spec::{Error, ErrorKind, Size};
use vm_memory::{Bytes, GuestAddress};

pub(super) const PAGE: u64 = 4096;
pub(super) const MIB: u64 = 1 << 20;

/// The word in the BIOS data area where a kernel marks the coming reset as warm or cold.
pub(super) const RESET_FLAG: u64 = 0x472;

/// The range that a PC reserves for firmware, from the extended BIOS data area up to 1 MiB.
pub(super) const FIRMWARE: Range<u64> = 0x9_fc00..MIB;

/// The MMIO hole below 4 GiB. RAM that would lie here goes above 4 GiB.
pub(super) const HOLE: Range<u64> = 0xc000_0000..1 << 32;
pub(super) const LOCAL_APIC: u32 = 0xfee0_0000;
pub(super) const ECAM: u32 = 0xfef0_0000;
pub(super) const KVM_TSS: usize = 0xfffb_d000;
/// Outside RAM, the PCI windows and the fixed devices.
pub(crate) const UNUSED_PAGE: u64 = 0xfffb_0000;

/// The number of IOAPIC pins. They take the first GSIs.
pub(crate) const LEGACY_LINES: u32 = PINS as u32;

/// The base port and the IRQ of COM1 and COM2.
pub(super) const SERIAL: [(u16, u8); 2] = [(0x3f8, 4), (0x2f8, 3)];
pub(super) const SERIAL_REGISTERS: u8 = 8;
/// Tells a serial port from the test device, which can drive the same line.
pub(super) const SERIAL_DRIVER: u8 = 1;
pub(super) const PVPANIC_PORT: u16 = 0x505;
pub(super) const FW_CFG_PORT: u16 = 0x510;
pub(super) const PCI_CONFIG_PORT: u16 = 0xcf8;
pub(super) const PCI_PORTS: (u16, u16) = (0x0d00, 0xffff);

/// Writes a structure to one of the places above.
pub(super) fn put(ram: &Ram, address: u64, bytes: &[u8]) -> Result<(), Error> {
    let written = ram.write_slice(bytes, GuestAddress(address));
    written.map_err(|error| Error::from_cause(ErrorKind::Host, error))
}

/// The guest-physical ranges that `size` bytes of RAM occupy.
pub(super) fn ram(size: u64) -> impl Iterator<Item = Range<u64>> {
    let low = size.min(HOLE.start);
    [0..low, HOLE.end..HOLE.end + size - low].into_iter().filter(|range| !range.is_empty())
}

pub(super) fn pci_windows(ram_size: u64, address_bits: u32) -> Result<Windows, Error> {
    let ram_end = ram(ram_size).map(|range| range.end).fold(HOLE.end, u64::max);
    // Four levels of page tables reach 46 bits of physical memory in Linux.
    let memory64 = ram_end.next_multiple_of(1 << 30)..1 << address_bits.min(46);
    if memory64.is_empty() {
        let size = Size(ram_size);
        return Err(Error::config(format!(
            "{size} of memory does not fit in this CPU's {address_bits} address bits"
        )));
    }
    let ports = PCI_PORTS.0.into()..u64::from(PCI_PORTS.1) + 1;
    Ok(Windows {
        ports,
        memory32: HOLE.start..IOAPIC.into(),
        memory64,
        end_of_low_ram: ram_size.min(HOLE.start),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::x86::places::Places;

    #[test]
    fn no_ram_is_lost_around_the_pci_window() {
        for size in [2, 3071, 3072, 3073, 3330, 4096, 8192].map(|mib| mib * MIB) {
            let map = Places::around(Vec::new()).memory_map(size);
            assert_eq!(map.iter().map(|entry| entry.1).sum::<u64>(), size);
            let windows = pci_windows(size, 40).unwrap();
            for (start, length, _) in map {
                assert!(start + length <= HOLE.start || start >= HOLE.end);
                assert!(start + length <= windows.memory64.start);
            }
        }
    }
}

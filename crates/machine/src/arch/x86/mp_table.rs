//! The table of Intel's MultiProcessor Specification 1.4, for kernels that read no ACPI.

use tandem_devices::pc::{IOAPIC, TIMER_PIN};
use tandem_devices::pci::INTERRUPT_LINE;

use super::layout::LOCAL_APIC;
use super::tables::{Inventory, Tables, checksum};

const REVISION: u8 = 4;
const HEADER_SIZE: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const PCI: u8 = 0;
const ISA: u8 = 1;
const ENABLED: u8 = 1;
const BOOTSTRAP: u8 = 2;
const NMI: u8 = 1;
const EXTERNAL: u8 = 3;
const ACTIVE_HIGH: u8 = 1;
const ALL_APICS: u8 = 0xff;
const CASCADE_LINE: u8 = 2;

/// Adds the configuration table, and returns the floating pointer to it.
pub(super) fn add(tables: &mut Tables, board: &Inventory) -> Vec<u8> {
    let entries = entries(board);
    let word = |value: usize| u16::try_from(value).unwrap_or(0).to_le_bytes();
    let body = entries.concat();
    let mut table = [
        &b"PCMP"[..],
        &word(HEADER_SIZE + body.len()),
        &[REVISION, 0],
        b"TANDEM  TANDEMVM    \0\0\0\0\0\0",
        &word(entries.len()),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);
    let mut pointer =
        [&b"_MP_"[..], &tables.add(&table).to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    pointer
}

fn entries(board: &Inventory) -> Vec<Vec<u8>> {
    let processor = |id| {
        let flags = if id == 0 { ENABLED | BOOTSTRAP } else { ENABLED };
        // The APIC's version; then family 6, with an FPU and an APIC.
        [&[PROCESSOR, id, 0x14, flags][..], &[0, 6, 0, 0, 1, 2, 0, 0], &[0; 8]].concat()
    };
    let mut entries = Vec::from_iter((0..board.cpus).map(processor));
    entries.extend(
        [(PCI, b"PCI   "), (ISA, b"ISA   ")].map(|(id, name)| [&[BUS, id][..], name].concat()),
    );
    entries.push([[IO_APIC, 0, 0x11, ENABLED], IOAPIC.to_le_bytes()].concat());

    // Each has its type, flags, source bus and line, and destination APIC and pin.
    let to_ioapic = |flags, bus, line, pin| vec![IO_INTERRUPT, 0, flags, 0, bus, line, 0, pin];
    let slots = board.slots_with_pin.iter();
    entries.extend(slots.map(|slot| to_ioapic(ACTIVE_HIGH, PCI, slot << 2, INTERRUPT_LINE)));
    let lines = (0..16).filter(|line| ![CASCADE_LINE, INTERRUPT_LINE].contains(line));
    entries.extend(
        lines.map(|line| to_ioapic(0, ISA, line, if line == 0 { TIMER_PIN } else { line })),
    );
    entries.push(vec![LOCAL_INTERRUPT, EXTERNAL, 0, 0, ISA, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, ISA, 0, ALL_APICS, 1]);
    entries
}

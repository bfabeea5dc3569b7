//! What a BIOS leaves in memory for a kernel to find.

use tandem_devices::ram::Ram;
use tandem_spec::Error;

use super::layout::{self, FIRMWARE, put};
use super::places::Places;
use super::tables::{Inventory, Tables};
use super::{acpi, mp_table};

/// In the BIOS data area: the serial ports, the EBDA's segment, and the KiB of base memory.
const SERIAL_PORTS: u64 = 0x400;
const EBDA_SEGMENT: u64 = 0x40e;
const BASE_MEMORY: u64 = 0x413;
/// SeaBIOS puts its pointers into this segment, and some kernels scan no other.
const BIOS_SEGMENT: u64 = 0xf_0000;

pub(super) fn write(ram: &Ram, places: &Places, board: &Inventory) -> Result<(), Error> {
    // The first bytes are for the RSDP.
    let mut tables = Tables { start: places.tables, bytes: vec![0; 64] };
    let rsdp = acpi::add_tables(&mut tables, board);
    let mp_pointer = mp_table::add(&mut tables, board);
    tables.bytes[..rsdp.len()].copy_from_slice(&rsdp);
    put(ram, tables.start, &tables.bytes)?;

    let ports = layout::SERIAL.iter().take(board.serial_ports);
    let ports = Vec::from_iter(ports.flat_map(|(port, _)| port.to_le_bytes()));
    let fixed: [(u64, &[u8]); _] = [
        (SERIAL_PORTS, &ports),
        (EBDA_SEGMENT, &(FIRMWARE.start >> 4).to_le_bytes()[..2]),
        (BASE_MEMORY, &(FIRMWARE.start >> 10).to_le_bytes()[..2]),
        // The EBDA starts with its size in KiB. A pointer there spares Linux a scan of the BIOS.
        (FIRMWARE.start, &[1]),
        (FIRMWARE.start + 16, &mp_pointer),
        (BIOS_SEGMENT, &rsdp),
        (BIOS_SEGMENT + 64, &mp_pointer),
    ];
    let is_free =
        |(at, bytes): &(u64, &[u8])| places.is_outside_image(*at..at + bytes.len() as u64);
    fixed.into_iter().filter(is_free).try_for_each(|(address, bytes)| put(ram, address, bytes))
}

//! The ACPI tables.

use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpaceCacheable, EISAName, Name, ResourceTemplate};
use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, ProcessorLocalApic};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use tandem_devices::pc::{self, pm};
use tandem_devices::pci::{ECAM_SIZE, INTERRUPT_LINE};

use super::layout;
use super::tables::{Inventory, Tables, checksum};

const OEM: [u8; 6] = *b"TANDEM";
const TABLE: [u8; 8] = *b"TANDEMVM";
const HEADER_SIZE: u32 = 36;

const SCI_LINE: u8 = 9;
const NO_VGA: u16 = 1 << 2;
const CMOS_CENTURY: u8 = 0x32;
/// A latency this high says that the CPU has no such sleep state.
const NO_STATE: u16 = 0xfff;
const HAS_PICS: u32 = 1;

/// Adds the tables, and returns the RSDP that leads to them.
pub(super) fn add_tables(tables: &mut Tables, board: &Inventory) -> Vec<u8> {
    let mut add = |table: &dyn Aml| tables.add(&bytes_of(table));
    let fadt = fadt(add(&dsdt(board)), add(&FACS::new()));
    let mut mcfg = MCFG::new(OEM, TABLE, 1);
    mcfg.add_ecam(layout::ECAM.into(), 0, 0, 0);
    let listed = [add(&fadt), add(&madt(board.cpus)), add(&hpet()), add(&mcfg)];
    let rsdt = add(&table(*b"RSDT", listed.map(u32::to_le_bytes).as_flattened()));
    let xsdt = add(&table(*b"XSDT", listed.map(u64::from).map(u64::to_le_bytes).as_flattened()));

    // acpi_tables leaves the RSDT's address at zero. The first checksum covers it, and the second
    // covers the first, so that one stays right.
    let mut rsdp = bytes_of(&Rsdp::new(OEM, xsdt.into()));
    rsdp[16..20].copy_from_slice(&rsdt.to_le_bytes());
    rsdp[8] = rsdp[8].wrapping_add(checksum(&rsdt.to_le_bytes()));
    rsdp
}

fn bytes_of(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

fn table(signature: [u8; 4], body: &[u8]) -> Sdt {
    let mut table = Sdt::new(signature, HEADER_SIZE, 1, OEM, TABLE, 1);
    table.append_slice(body);
    table
}

/// Every address is in a field of ACPI 1.0, because small kernels read no other.
fn fadt(dsdt: u32, facs: u32) -> impl Aml + use<> {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    // The two button flags say that there is no such fixed button.
    let flags = [Flags::Wbinvd, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, TABLE, 1), FADTBuilder::flag);
    (fadt.firmware_ctrl, fadt.dsdt, fadt.x_dsdt) =
        (facs.into(), dsdt.into(), u64::from(dsdt).into());
    (fadt.pm1a_evt_blk, fadt.pm1_evt_len) = (u32::from(pm::EVENT_PORT).into(), 4);
    (fadt.pm1a_cnt_blk, fadt.pm1_cnt_len) = (u32::from(pm::CONTROL_PORT).into(), 2);
    (fadt.pm_tmr_blk, fadt.pm_tmr_len) = (u32::from(pm::TIMER_PORT).into(), 4);
    (fadt.sci_int, fadt.century) = (u16::from(SCI_LINE).into(), CMOS_CENTURY);
    (fadt.p_lvl2_lat, fadt.p_lvl3_lat) = (NO_STATE.into(), NO_STATE.into());
    fadt.iapc_boot_arch = NO_VGA.into();
    (fadt.reset_reg, fadt.reset_value) = (port(pm::RESET_PORT), pm::RESET_VALUE);
    fadt.sleep_control_reg = port(pm::SLEEP_PORT);
    fadt.sleep_status_reg = port(pm::SLEEP_PORT);
    fadt.finalize()
}

/// acpi_tables' own MADT has neither the flags nor the overrides of a PC.
fn madt(cpus: u8) -> Sdt {
    const LEVEL_HIGH: u8 = 0b1101;
    let mut body = [layout::LOCAL_APIC, HAS_PICS].map(u32::to_le_bytes).concat();
    for id in 0..cpus {
        ProcessorLocalApic::new(id, id, EnabledStatus::Enabled).to_aml_bytes(&mut body);
    }
    IoApic::new(0, pc::IOAPIC, 0).to_aml_bytes(&mut body);
    let levels = [SCI_LINE, INTERRUPT_LINE].map(|line| (line, line, LEVEL_HIGH));
    for (line, pin, flags) in [(0, pc::TIMER_PIN, 0)].into_iter().chain(levels) {
        body.extend([2, 10, 0, line, pin, 0, 0, 0, flags, 0]);
    }
    // Each CPU has NMI on LINT1.
    body.extend([4, 6, 0xff, 0, 0, 1]);
    table(*b"APIC", &body)
}

fn hpet() -> Sdt {
    let address =
        GAS::new(AddressSpace::SystemMemory, 0, 0, AccessSize::Undefined, pc::HPET.into());
    table(*b"HPET", &[&pc::HPET_ID.to_le_bytes()[..], &bytes_of(&address), &[0; 4]].concat())
}

fn dsdt(&Inventory { cpus, serial_ports, windows, slots_with_pin }: &Inventory) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, 6, OEM, TABLE, 1);
    let mut device = |name: &str, id: &dyn Aml, unique: u8, resources: Vec<&dyn Aml>| {
        let (id, unique) = (Name::new("_HID".into(), id), Name::new("_UID".into(), &unique));
        let has_resources = !resources.is_empty();
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        let mut fields: Vec<&dyn Aml> = vec![&id, &unique];
        if has_resources {
            fields.push(&resources);
        }
        let path = format!("\\_SB_.{name}");
        dsdt.append_slice(&bytes_of(&aml::Device::new(path.as_str().into(), fields)));
    };
    let ports = |first, count| aml::IO::new(first, first, 1, count);
    let memory = |kind, window: &std::ops::Range<u64>| {
        aml::AddressSpace::new_memory(kind, true, window.start, window.end - 1, None)
    };

    device(
        "PCI0",
        &EISAName::new("PNP0A03"),
        0,
        vec![
            &aml::AddressSpace::new_bus_number(0u16, 0),
            &ports(layout::PCI_CONFIG_PORT, 8),
            &aml::AddressSpace::new_io(layout::PCI_PORTS.0, layout::PCI_PORTS.1, None),
            &memory(AddressSpaceCacheable::NotCacheable, &windows.memory32),
            &memory(AddressSpaceCacheable::Cacheable, &windows.memory64),
        ],
    );
    for (index, (port, line)) in (0..).zip(layout::SERIAL).take(serial_ports) {
        let (registers, edge) = (
            ports(port, layout::SERIAL_REGISTERS),
            aml::Interrupt::new(true, true, false, false, line.into()),
        );
        device(
            &format!("COM{}", index + 1),
            &EISAName::new("PNP0501"),
            index,
            vec![&registers, &edge],
        );
    }
    // Linux uses ECAM only if a device reserves it.
    let ecam = aml::Memory32Fixed::new(true, layout::ECAM, ECAM_SIZE);
    device("ECAM", &EISAName::new("PNP0C02"), 0, vec![&ecam]);
    device("PEVT", &"QEMU0001", 0, vec![&ports(layout::PVPANIC_PORT, 1)]);
    for id in 0..cpus {
        device(&format!("C{id:03}"), &"ACPI0007", id, Vec::new());
    }

    let slots = Vec::from_iter(slots_with_pin.iter().map(|&slot| u32::from(slot) << 16 | 0xffff));
    let route = |slot| aml::Package::new(vec![slot, &aml::ZERO, &aml::ZERO, &INTERRUPT_LINE]);
    let routes = Vec::from_iter(slots.iter().map(|slot| route(slot as &dyn Aml)));
    // Linux complains of a table that is empty.
    if !routes.is_empty() {
        let routes = aml::Package::new(routes.iter().map(|it| it as _).collect());
        dsdt.append_slice(&bytes_of(&Name::new("\\_SB_.PCI0._PRT".into(), &routes)));
    }
    let soft_off = aml::Package::new(vec![&pm::SLEEP_TYPE_OFF, &pm::SLEEP_TYPE_OFF]);
    dsdt.append_slice(&bytes_of(&Name::new("_S5_".into(), &soft_off)));
    dsdt
}

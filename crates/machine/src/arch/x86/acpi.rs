//! The tables of a hardware-reduced ACPI machine.

use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpaceCacheable, EISAName, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use tandem_devices::pci::Windows;
use tandem_devices::power::{RESET_VALUE, SLEEP_TYPE_OFF};
use tandem_spec::Error;
use vm_memory::GuestMemoryMmap;

use super::layout::{self, put};

const OEM: [u8; 6] = *b"TANDEM";
const TABLE: [u8; 8] = *b"TANDEMVM";

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

pub(super) fn write_tables(
    ram: &GuestMemoryMmap,
    cpus: u8,
    serial_ports: usize,
    has_cmos: bool,
    windows: &Windows,
) -> Result<(), Error> {
    let mut next = layout::ACPI.start + Rsdp::len() as u64;
    let mut place = |table: &dyn Aml| {
        let (address, bytes) = (next.next_multiple_of(16), bytes_of(table));
        next = address + bytes.len() as u64;
        put(ram, address, &bytes).map(|()| address)
    };
    let dsdt = place(&dsdt(cpus, serial_ports, windows))?;
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt, has_cmos))?);
    xsdt.add_entry(place(&madt(cpus))?);
    put(ram, layout::ACPI.start, &bytes_of(&Rsdp::new(OEM, place(&xsdt)?)))
}

fn bytes_of(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64, has_cmos: bool) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    // The two button flags say that there is no such fixed button.
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, TABLE, 1), FADTBuilder::flag);
    fadt.iapc_boot_arch = (NO_VGA | if has_cmos { 0 } else { NO_CMOS_CLOCK }).into();
    (fadt.reset_reg, fadt.reset_value) = (port(layout::RESET_PORT), RESET_VALUE);
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.dsdt_64(dsdt).finalize()
}

fn madt(cpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IOAPIC, 0));
    madt.add_structure(TimerOverride([2, 10, 0, 0, layout::TIMER_PIN, 0, 0, 0, 0, 0]));
    madt
}

/// The MADT's interrupt source override for IRQ 0, as raw bytes: acpi_tables has no type for it.
#[derive(Clone, Copy, zerocopy::Immutable, zerocopy::IntoBytes)]
#[repr(transparent)]
struct TimerOverride([u8; 10]);

impl Aml for TimerOverride {
    fn to_aml_bytes(&self, sink: &mut dyn acpi_tables::AmlSink) {
        sink.vec(&self.0);
    }
}

fn dsdt(cpus: u8, serial_ports: usize, windows: &Windows) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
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
            &ports(0xcf8, 8),
            &aml::AddressSpace::new_io(layout::PCI_PORTS.0, layout::PCI_PORTS.1, None),
            &memory(AddressSpaceCacheable::NotCacheable, &windows.memory32),
            &memory(AddressSpaceCacheable::Cacheable, &windows.memory64),
        ],
    );
    for (index, (port, line)) in (0..).zip(layout::SERIAL).take(serial_ports) {
        let (registers, edge) = (
            ports(port, layout::SERIAL_REGISTERS),
            aml::Interrupt::new(true, true, false, false, line),
        );
        device(
            &format!("COM{}", index + 1),
            &EISAName::new("PNP0501"),
            index,
            vec![&registers, &edge],
        );
    }
    device("PEVT", &"QEMU0001", 0, vec![&ports(layout::PVPANIC_PORT, 1)]);
    for id in 0..cpus {
        device(&format!("C{id:03}"), &"ACPI0007", id, Vec::new());
    }

    let soft_off = aml::Package::new(vec![&SLEEP_TYPE_OFF, &SLEEP_TYPE_OFF]);
    dsdt.append_slice(&bytes_of(&Name::new("_S5_".into(), &soft_off)));
    dsdt
}

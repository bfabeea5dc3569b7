//! The fixed devices of the PC, and how they are wired.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_devices::bus::{Bus, Device};
use tandem_devices::host::{self, EventLoop, Host, Space};
use tandem_devices::lifecycle::{Lifecycle, Snapshot};
use tandem_devices::pc::{Chips, Chipset, FwCfg, FwCfgState, TestDevice, TestDeviceState};
use tandem_devices::pci::{self, ConfigPorts, Ecam, Function, Root, RootState};
use tandem_devices::power::{PowerPort, Switch};
use tandem_devices::ram::Ram;
use tandem_devices::serial::{SerialPort, SerialSnapshot};
use tandem_devices::stream::Stream;
use tandem_spec::{Error, ErrorKind, Outcome};
use vm_memory::{Bytes, GuestAddress};

use super::platform::Platform;
use super::tables::Inventory;
use super::vcpu::VcpuDevices;
use super::{firmware, layout};

const SWITCHES: [(u16, Switch); 6] = [
    (0x64, Switch::KeyboardReset),
    (0x80, Switch::Delay),
    (0x92, Switch::SystemControl),
    (0xf4, Switch::DebugExit),
    (layout::PVPANIC_PORT, Switch::Pvpanic),
    (layout::PCI_CONFIG_PORT + 1, Switch::ResetControl),
];

/// The bus, and those of the fixed devices that have a state.
pub(crate) struct Board {
    pub(crate) vcpu_devices: VcpuDevices,
    pci: Arc<Root>,
    serial: Vec<Arc<SerialPort>>,
    fw_cfg: Arc<FwCfg>,
    test_device: Arc<TestDevice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BoardSnapshot {
    pci: RootState,
    serial: Vec<SerialSnapshot>,
    fw_cfg: FwCfgState,
    test_device: TestDeviceState,
    chips: Chips,
}

impl Board {
    /// Puts `functions` into the PCI slots from 1 on, and gives each stream a serial port.
    pub(crate) fn new(
        platform: &Platform,
        host: Arc<dyn Host>,
        event_loop: &dyn EventLoop,
        streams: &[Arc<Stream>],
        functions: Vec<Arc<dyn Function>>,
    ) -> Result<Self, Error> {
        let (bus, kernel) = (Arc::new(Bus::default()), &platform.kernel);
        let low = kernel.memory.min(layout::HOLE.start);
        let ram = [low, kernel.memory - low];
        let chipset = Chipset::new(host.clone(), event_loop, &bus, ram, kernel.cpus)?;
        let test_device = TestDevice::new(&bus, chipset.clone());
        let at_port = |port: u16, count: u64, device: Arc<dyn Device>| {
            let port = u64::from(port);
            bus.insert_fixed(Space::Ports, port..port + count, port, device);
        };
        for (port, switch) in SWITCHES {
            at_port(port, 1, Arc::new(PowerPort { switch, host: host.clone() }));
        }
        let map = kernel.places.memory_map(kernel.memory);
        let fw_cfg = Arc::new(FwCfg::new(kernel.cpus, kernel.memory, &map));
        at_port(layout::FW_CFG_PORT, 2, fw_cfg.clone());

        let line_for = |slot| chipset.line(pci::INTERRUPT_LINE, slot);
        let pci = Root::new(&bus, platform.windows.clone(), functions, line_for);
        let pci = Arc::new(pci.map_err(|full| Error::from_cause(ErrorKind::Config, full))?);
        pci.map_bars()?;
        let (port, ecam) = (u64::from(layout::PCI_CONFIG_PORT), u64::from(layout::ECAM));
        // The reset control register lies in between.
        for ports in [port..port + 1, port + 2..port + 8] {
            bus.insert_fixed(Space::Ports, ports, port, Arc::new(ConfigPorts(pci.clone())));
        }
        let pages = ecam..ecam + u64::from(pci::ECAM_SIZE);
        bus.insert_fixed(Space::Memory, pages, ecam, Arc::new(Ecam(pci.clone())));

        let mut serial = Vec::new();
        for (stream, (port, line)) in streams.iter().zip(layout::SERIAL) {
            let line = chipset.line(line, layout::SERIAL_DRIVER);
            let device = SerialPort::new(line, stream.clone(), kernel.is_linux);
            at_port(port, layout::SERIAL_REGISTERS.into(), device.clone());
            serial.push(device);
        }
        Ok(Self { vcpu_devices: VcpuDevices { bus, chipset }, pci, serial, fw_cfg, test_device })
    }

    /// Writes the tables that describe this board to the kernel.
    pub(crate) fn describe(&self, platform: &Platform, ram: &Ram) -> Result<(), Error> {
        let inventory = Inventory {
            cpus: platform.kernel.cpus,
            serial_ports: self.serial.len(),
            windows: &platform.windows,
            slots_with_pin: self.pci.slots_with_pin(),
        };
        firmware::write(ram, &platform.kernel.places, &inventory)
    }

    /// The chipset comes last, because the others drive its lines.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        let others: [&dyn Lifecycle; _] =
            [&*self.pci, &*self.fw_cfg, &*self.test_device, &*self.vcpu_devices.chipset];
        self.serial.iter().map(|it| &**it as _).chain(others)
    }

    pub(crate) fn save(&self) -> BoardSnapshot {
        BoardSnapshot {
            pci: self.pci.save(),
            serial: self.serial.iter().map(|it| it.save()).collect(),
            fw_cfg: self.fw_cfg.save(),
            test_device: self.test_device.save(),
            chips: self.vcpu_devices.chipset.save(),
        }
    }

    pub(crate) fn restore(&self, saved: &BoardSnapshot) -> host::Result {
        self.pci.restore(&saved.pci)?;
        self.serial.iter().zip(&saved.serial).try_for_each(|(it, state)| it.restore(state))?;
        self.fw_cfg.restore(&saved.fw_cfg)?;
        self.test_device.restore(&saved.test_device)?;
        self.vcpu_devices.chipset.restore(&saved.chips)
    }
}

/// Tells a panic from a reboot in a kernel without pvpanic: with `reboot=panic_warm`, Linux marks
/// the reset after a panic as warm, and no other.
pub(crate) fn detect_panic_reset(outcome: Outcome, ram: &Ram) -> Outcome {
    const WARM: u16 = 0x1234;
    let is_warm = ram.read_obj::<u16>(GuestAddress(layout::RESET_FLAG)).is_ok_and(|f| f == WARM);
    if outcome == Outcome::Reset && is_warm { Outcome::Panicked } else { outcome }
}

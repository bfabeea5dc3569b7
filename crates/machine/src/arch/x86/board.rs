//! The fixed devices of the PC, and how they are wired.

use std::sync::Arc;

use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    kvm_irq_routing_entry, kvm_irq_routing_irqchip,
};
use tandem_devices::bus::{Bus, Device, Space};
use tandem_devices::host::{self, Host};
use tandem_devices::lifecycle::{Lifecycle, Snapshot};
use tandem_devices::pci::{CONFIG_PORTS, Function, Root, RootState};
use tandem_devices::power::{PowerPort, Switch};
use tandem_devices::rtc::{Rtc, RtcState};
use tandem_devices::serial::{SerialPort, SerialState};
use tandem_devices::stream::Stream;
use tandem_spec::{Error, ErrorKind, Outcome};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout;
use super::platform::Platform;

/// The number of IOAPIC pins. They take the first GSIs.
pub(crate) const LEGACY_LINES: u32 = 24;

const SWITCHES: [(u16, Switch); 6] = [
    (layout::SLEEP_PORT, Switch::AcpiSleep),
    (layout::RESET_PORT, Switch::AcpiReset),
    (layout::KEYBOARD_PORT, Switch::KeyboardReset),
    (layout::PVPANIC_PORT, Switch::Pvpanic),
    (layout::DEBUG_EXIT_PORT, Switch::DebugExit),
    (layout::QEMU_POWER_PORT, Switch::QemuPowerControl),
];

/// The bus, and those of the fixed devices that have a state.
pub(crate) struct Board {
    pub(crate) bus: Arc<Bus>,
    pci: Arc<Root>,
    serial: Vec<Arc<SerialPort>>,
    rtc: Option<Arc<Rtc>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BoardSnapshot {
    pci: RootState,
    serial: Vec<SerialState>,
    rtc: Option<RtcState>,
}

impl Board {
    /// Puts `functions` into the PCI slots from 1 on, and gives each stream a serial port.
    pub(crate) fn new(
        platform: &Platform,
        host: Arc<dyn Host>,
        streams: &[Arc<Stream>],
        functions: Vec<Arc<dyn Function>>,
    ) -> Result<Self, Error> {
        let (bus, kernel) = (Arc::new(Bus::default()), &platform.kernel);
        let at_port = |port: u16, count: u64, device: Arc<dyn Device>| {
            bus.insert(Space::Ports, port.into(), count, device);
        };
        for (port, switch) in SWITCHES {
            at_port(port, 1, Arc::new(PowerPort { switch, host: host.clone() }));
        }
        let pci = Root::new(&bus, platform.windows.clone(), functions);
        let pci = Arc::new(pci.map_err(|full| Error::from_cause(ErrorKind::Config, full))?);
        pci.settle()?;
        bus.insert(
            Space::Ports,
            CONFIG_PORTS.start,
            CONFIG_PORTS.end - CONFIG_PORTS.start,
            pci.clone(),
        );

        let mut serial = Vec::new();
        for (stream, (port, line)) in streams.iter().zip(layout::SERIAL) {
            let device = SerialPort::new(host.clone(), line, stream.clone(), kernel.is_linux);
            at_port(port, layout::SERIAL_REGISTERS.into(), device.clone());
            serial.push(device);
        }
        let mut rtc = None;
        if platform.has_legacy_timers() {
            let low = kernel.memory.min(layout::HOLE.start);
            at_port(
                layout::CMOS_PORT,
                2,
                rtc.insert(Arc::new(Rtc::new(low, kernel.memory - low))).clone(),
            );
        }
        Ok(Self { bus, pci, serial, rtc })
    }

    fn all(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        let serial = self.serial.iter().map(|it| &**it as &dyn Lifecycle);
        serial.chain(self.rtc.iter().map(|it| &**it as _)).chain([&*self.pci as _])
    }
}

impl Lifecycle for Board {
    fn reset(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::reset)
    }

    fn quiesce(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::quiesce)
    }

    fn resume(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::resume)
    }
}

impl Snapshot for Board {
    type State = BoardSnapshot;

    fn save(&self) -> BoardSnapshot {
        BoardSnapshot {
            pci: self.pci.save(),
            serial: self.serial.iter().map(|it| it.save()).collect(),
            rtc: self.rtc.as_ref().map(|it| it.save()),
        }
    }

    fn restore(&self, saved: &BoardSnapshot) -> host::Result {
        self.pci.restore(&saved.pci)?;
        for (port, state) in self.serial.iter().zip(&saved.serial) {
            port.restore(state)?;
        }
        if let (Some(rtc), Some(state)) = (&self.rtc, &saved.rtc) {
            rtc.restore(state)?;
        }
        Ok(())
    }
}

/// The GSI routes of the legacy lines. Each goes to the IOAPIC, and the first 16 to the PICs too.
pub(crate) fn legacy_routes() -> Vec<kvm_irq_routing_entry> {
    let route = |gsi, irqchip, pin| {
        let mut entry =
            kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_IRQCHIP, ..Default::default() };
        entry.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
        entry
    };
    let timer = u32::from(layout::TIMER_PIN);
    let lines = (0..LEGACY_LINES).filter(|&line| line != timer);
    let ioapic =
        lines.map(|line| route(line, KVM_IRQCHIP_IOAPIC, if line == 0 { timer } else { line }));
    let master = (0..8).map(|line| route(line, KVM_IRQCHIP_PIC_MASTER, line));
    let slave = (8..16).map(|line| route(line, KVM_IRQCHIP_PIC_SLAVE, line - 8));
    ioapic.chain(master).chain(slave).collect()
}

/// Tells a panic from a reboot in a kernel without pvpanic: with `reboot=panic_warm`, Linux marks
/// the reset after a panic as warm, and no other.
pub(crate) fn refine(outcome: Outcome, ram: &GuestMemoryMmap) -> Outcome {
    const WARM: u16 = 0x1234;
    let is_warm = ram.read_obj::<u16>(GuestAddress(layout::RESET_FLAG)).is_ok_and(|f| f == WARM);
    if outcome == Outcome::Reset && is_warm { Outcome::Panicked } else { outcome }
}

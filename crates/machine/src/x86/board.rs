//! The fixed devices of the PC, and how they are wired.

use std::sync::Arc;

use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    kvm_irq_routing_entry, kvm_irq_routing_irqchip,
};
use tandem_devices::bus::{Bus, Space};
use tandem_devices::pci::{CONFIG_PORTS, Function, Root, Windows};
use tandem_devices::power::{PowerPort, Switch};
use tandem_devices::rtc::Rtc;
use tandem_devices::serial::SerialPort;
use tandem_devices::stream::Stream;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{Guest, layout};
use crate::kvm::vm::Vm;
use crate::{Ending, Error};

/// The IOAPIC's pins, which are the first routes.
pub(crate) const LEGACY_LINES: u32 = 24;

impl Guest {
    /// Makes the bus, with `functions` in the PCI slots from 1 on. Each stream gets a serial port.
    pub(crate) fn wire(
        &self,
        vm: &Arc<Vm>,
        windows: Windows,
        serial: Vec<Arc<Stream>>,
        functions: Vec<Arc<dyn Function>>,
    ) -> Result<Arc<Bus>, Error> {
        let bus = Arc::new(Bus::default());
        for (port, switch) in [
            (layout::SLEEP_PORT, Switch::AcpiSleep),
            (layout::RESET_PORT, Switch::AcpiReset),
            (layout::KEYBOARD_PORT, Switch::KeyboardReset),
            (layout::PVPANIC_PORT, Switch::Pvpanic),
            (layout::DEBUG_EXIT_PORT, Switch::DebugExit),
            (layout::QEMU_POWER_PORT, Switch::QemuPowerControl),
        ] {
            bus.insert(
                Space::Ports,
                port.into(),
                1,
                Arc::new(PowerPort { switch, host: vm.clone() }),
            );
        }
        let root =
            Root::new(&bus, windows, functions).map_err(|full| Error::Config(full.to_string()))?;
        root.settle()?;
        bus.insert(
            Space::Ports,
            CONFIG_PORTS.start,
            CONFIG_PORTS.end - CONFIG_PORTS.start,
            Arc::new(root),
        );
        for (stream, (port, line)) in serial.into_iter().zip(layout::SERIAL) {
            let device = SerialPort::new(vm.clone(), line, stream, self.is_linux);
            bus.insert(Space::Ports, port.into(), layout::SERIAL_REGISTERS.into(), device);
        }
        if !self.is_linux {
            let low = self.memory.min(layout::HOLE.start);
            bus.insert(
                Space::Ports,
                layout::CMOS_PORT.into(),
                2,
                Arc::new(Rtc::new(low, self.memory - low)),
            );
        }
        Ok(bus)
    }
}

/// Each line goes to the IOAPIC, and the first 16 to the PICs too.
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
pub(crate) fn refine(ending: Ending, ram: &GuestMemoryMmap) -> Ending {
    const WARM: u16 = 0x1234;
    let is_warm = ram.read_obj::<u16>(GuestAddress(layout::RESET_FLAG)).is_ok_and(|f| f == WARM);
    if matches!(ending, Ending::Reset) && is_warm { Ending::Panic } else { ending }
}

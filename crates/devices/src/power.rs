//! The ports through which a guest ends its boot. They have no state.

use std::sync::Arc;

use tandem_spec::Outcome;

use crate::bus::Device;
use crate::host::{Host, Result};

/// The sleep type that the ACPI tables give for S5, soft off.
pub const SLEEP_TYPE_OFF: u8 = 5;
/// What the ACPI tables tell the guest to write for a reset.
pub const RESET_VALUE: u8 = 1;

const SLEEP_ENABLE: u8 = 1 << 5;
const KEYBOARD_PULSE_RESET: u8 = 0xfe;
const QEMU_POWER_OFF: [u8; 2] = 0x2000u16.to_le_bytes();
const PVPANIC_PANICKED: u8 = 1;

/// The register that a power port emulates.
#[derive(Clone, Copy, Debug)]
pub enum Switch {
    /// ACPI's sleep control register, which is its sleep status register too.
    AcpiSleep,
    /// ACPI's reset register.
    AcpiReset,
    /// The keyboard controller's command port, where PCs keep their reset line.
    KeyboardReset,
    /// QEMU's pvpanic.
    Pvpanic,
    /// QEMU's isa-debug-exit.
    DebugExit,
    /// QEMU's PM1a control register. Small guests write to it to power off, without consulting
    /// ACPI.
    QemuPowerControl,
}

/// An I/O port through which the guest powers off, resets, or reports a panic or an exit code.
pub struct PowerPort {
    /// The register that this port emulates.
    pub switch: Switch,
    /// The machine to shut down.
    pub host: Arc<dyn Host>,
}

impl Device for PowerPort {
    fn read(&self, _offset: u64, data: &mut [u8]) -> Result {
        // pvpanic reads as the events that it supports. For the other ports, zero means "not busy".
        data.fill(if matches!(self.switch, Switch::Pvpanic) { PVPANIC_PANICKED } else { 0 });
        Ok(())
    }

    fn write(&self, _offset: u64, data: &[u8]) -> Result {
        let Some(&value) = data.first() else { return Ok(()) };
        self.host.shut_down(match self.switch {
            Switch::AcpiSleep if value & 0x3c == SLEEP_ENABLE | SLEEP_TYPE_OFF << 2 => {
                Outcome::PoweredOff
            }
            Switch::AcpiReset if value == RESET_VALUE => Outcome::Reset,
            Switch::KeyboardReset if value == KEYBOARD_PULSE_RESET => Outcome::Reset,
            Switch::Pvpanic if value & PVPANIC_PANICKED != 0 => Outcome::Panicked,
            Switch::QemuPowerControl if data == QEMU_POWER_OFF => Outcome::PoweredOff,
            Switch::DebugExit => Outcome::DebugExit(
                data.iter().rev().fold(0, |all, &byte| all << 8 | u32::from(byte)),
            ),
            _ => return Ok(()),
        });
        Ok(())
    }
}

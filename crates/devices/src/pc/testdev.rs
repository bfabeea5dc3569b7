//! QEMU's `pc-testdev`, on which kvm-unit-tests try port and memory accesses, and interrupt lines.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Chipset, PINS};
use crate::bus::{Bus, Device};
use crate::host::{Result, Space};
use crate::lifecycle::{Lifecycle, Snapshot};

/// Two words that read back what was written, with a port between them that asks QEMU to drop a
/// page from its cache. Here that one is a third such word.
const PORTS: Range<u64> = 0xe0..0xec;
/// One port for each line. A write sets the line's level.
const LINES: Range<u64> = 0x2000..0x2000 + PINS as u64;
/// Reads back what was written, and each access exits.
const MEMORY: Range<u64> = 0xff00_0000..0xff01_0000;

/// No PCI device has slot 0, so its number is free to name this driver of a line.
const DRIVER: u8 = 0;

/// The bytes that were written, by their port or address.
pub type TestDeviceState = BTreeMap<u64, u8>;

/// The device. Its offsets are whole addresses.
pub struct TestDevice {
    chipset: Arc<Chipset>,
    written: Mutex<TestDeviceState>,
}

impl TestDevice {
    /// Puts the device on `bus`.
    pub fn new(bus: &Bus, chipset: Arc<Chipset>) -> Arc<Self> {
        let device = Arc::new(Self { chipset, written: Mutex::default() });
        for (space, range) in
            [(Space::Ports, PORTS), (Space::Ports, LINES), (Space::Memory, MEMORY)]
        {
            bus.insert_fixed(space, range, 0, device.clone());
        }
        device
    }
}

impl Device for TestDevice {
    fn read(&self, address: u64, data: &mut [u8]) -> Result {
        let written = self.written.lock();
        (address..).zip(data).for_each(|(at, byte)| *byte = written.get(&at).map_or(0, |&it| it));
        Ok(())
    }

    fn write(&self, address: u64, data: &[u8]) -> Result {
        if LINES.contains(&address) {
            let number = (address - LINES.start).to_le_bytes()[0];
            self.chipset.line(number, DRIVER)(data.iter().any(|&byte| byte != 0));
        } else {
            self.written.lock().extend((address..).zip(data.iter().copied()));
        }
        Ok(())
    }
}

impl Lifecycle for TestDevice {
    fn reset(&self) -> Result {
        self.restore(&TestDeviceState::new())
    }
}

impl Snapshot for TestDevice {
    type State = TestDeviceState;

    fn save(&self) -> TestDeviceState {
        self.written.lock().clone()
    }

    fn restore(&self, saved: &TestDeviceState) -> Result {
        self.written.lock().clone_from(saved);
        Ok(())
    }
}

//! A type 0 configuration space: its bytes, and a mask of the bits that the guest may write.

use serde::{Deserialize, Serialize};

use super::msix::PENDING_OFFSET;
use super::{Bar, BarKind, Control, Description};
use crate::bus::value_of;

pub(super) const SIZE: usize = 256;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
pub(crate) const STATUS: usize = 0x06;
const REVISION: usize = 0x08;
const CLASS: usize = 0x0a;
const CACHE_LINE_SIZE: usize = 0x0c;
const BARS: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const SUBSYSTEM: usize = 0x2e;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const INTERRUPT_PIN: usize = 0x3d;
const MSIX: u8 = 0x40;
const MSIX_CONTROL: usize = MSIX as usize + 2;

const DECODE_PORTS: u64 = 1 << 0;
const DECODE_MEMORY: u64 = 1 << 1;
const BUS_MASTER: u64 = 1 << 2;
const INTX_DISABLE: u64 = 1 << 10;
const HAS_CAPABILITIES: u64 = 1 << 4;
/// The bit of the status register that shows the interrupt pin.
pub(crate) const INTERRUPT_PENDING: u8 = 1 << 3;
const VENDOR_ID: u64 = 0x09;
const MSIX_ID: u64 = 0x11;
const MSIX_SIZE: usize = 12;
/// The vendor-specific capabilities lie from here on, each aligned to 4 bytes.
pub(crate) const FIRST_VENDOR_CAPABILITY: usize = MSIX as usize + MSIX_SIZE;
const MSIX_FUNCTION_MASK: u64 = 1 << 14;
const MSIX_ENABLE: u64 = 1 << 15;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ConfigSpace {
    #[serde(with = "serde_bytes")]
    bytes: [u8; SIZE],
    #[serde(with = "serde_bytes")]
    writable: [u8; SIZE],
}

impl ConfigSpace {
    /// Starts in the state that firmware would leave: decoding on, bus mastering off.
    pub(super) fn new(description: &Description) -> Self {
        let mut space = Self { bytes: [0; SIZE], writable: [0; SIZE] };
        space.define(VENDOR, 2, description.id.0.into(), 0);
        space.define(DEVICE, 2, description.id.1.into(), 0);
        let decode = DECODE_PORTS | DECODE_MEMORY;
        space.define(COMMAND, 2, decode, decode | BUS_MASTER | INTX_DISABLE);
        space.define(REVISION, 1, description.revision.into(), 0);
        space.define(CLASS, 2, description.class.into(), 0);
        space.define(CACHE_LINE_SIZE, 1, 0, 0xff);
        space.define(SUBSYSTEM_VENDOR, 2, description.subsystem.0.into(), 0);
        space.define(SUBSYSTEM, 2, description.subsystem.1.into(), 0);
        space.define(INTERRUPT_LINE, 1, 0, 0xff);
        if description.has_interrupt_pin {
            space.define(INTERRUPT_LINE, 1, super::INTERRUPT_LINE.into(), 0xff);
            space.define(INTERRUPT_PIN, 1, 1, 0);
        }
        if let Some((bar, vectors)) = description.msix {
            space.define(STATUS, 2, HAS_CAPABILITIES, 0);
            space.define(CAPABILITIES, 1, MSIX.into(), 0);
            space.define(MSIX.into(), 1, MSIX_ID, 0);
            space.define(MSIX_CONTROL, 2, u64::from(vectors) - 1, MSIX_ENABLE | MSIX_FUNCTION_MASK);
            space.define(MSIX_CONTROL + 2, 4, bar.into(), 0);
            space.define(MSIX_CONTROL + 6, 4, PENDING_OFFSET | u64::from(bar), 0);
        }
        let (mut last, mut at) = (usize::from(MSIX), FIRST_VENDOR_CAPABILITY);
        for body in &description.vendor_capabilities {
            let size = 3 + body.len();
            space.define(last + 1, 1, at as u64, 0);
            space.define(at, 3, VENDOR_ID | (size as u64) << 16, 0);
            space.bytes[at + 3..at + size].copy_from_slice(body);
            (last, at) = (at, at + size.next_multiple_of(4));
        }
        space
    }

    /// Adds a BAR. The address bits below its size are read-only, which is all that the guest needs
    /// to probe the size.
    pub(super) fn define_bar(&mut self, bar: Bar, address: u64) {
        let flags = match bar.kind {
            BarKind::Ports => 0b0001,
            BarKind::Memory32 => 0b0000,
            BarKind::Memory64 => 0b1100,
        };
        let (offset, width) = register_of(bar);
        self.define(offset, width, address | flags, !(bar.size - 1));
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        data.iter_mut().zip(self.bytes.iter().skip(offset)).for_each(|(out, &byte)| *out = byte);
    }

    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        let targets = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, writable), new) in targets.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }

    /// The address that the guest has programmed into `bar`, or `None` if decoding is off.
    pub(super) fn decoded_address(&self, bar: Bar) -> Option<u64> {
        let decode = if bar.kind == BarKind::Ports { DECODE_PORTS } else { DECODE_MEMORY };
        let (offset, width) = register_of(bar);
        (self.get(COMMAND, 2) & decode != 0).then(|| self.get(offset, width) & !(bar.size - 1))
    }

    pub(super) fn control(&self) -> Control {
        Control {
            bus_master: self.get(COMMAND, 2) & BUS_MASTER != 0,
            msix_enabled: self.get(MSIX_CONTROL, 2) & MSIX_ENABLE != 0,
            function_masked: self.get(MSIX_CONTROL, 2) & MSIX_FUNCTION_MASK != 0,
            intx_disabled: self.get(COMMAND, 2) & INTX_DISABLE != 0,
        }
    }

    fn define(&mut self, offset: usize, width: usize, value: u64, writable: u64) {
        self.bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
        self.writable[offset..][..width].copy_from_slice(&writable.to_le_bytes()[..width]);
    }

    fn get(&self, offset: usize, width: usize) -> u64 {
        value_of(&self.bytes[offset..][..width])
    }
}

/// The offset and width of `bar`'s register.
fn register_of(bar: Bar) -> (usize, usize) {
    (BARS + 4 * bar.index, if bar.kind == BarKind::Memory64 { 8 } else { 4 })
}

//! PCI bus 0. The root owns each function's configuration space, and tells the function only
//! what follows from it: where its BARs are, and whether it may interrupt.

mod access;
mod config;
pub(crate) mod irqfd;
mod msix;
mod root;
pub(crate) mod vectors;

pub use access::{ConfigPorts, ECAM_SIZE, Ecam};
pub(crate) use config::{FIRST_VENDOR_CAPABILITY, INTERRUPT_PENDING, STATUS};
pub(crate) use msix::MsixTable;
pub use msix::VectorState;
pub use root::{NoRoom, Root, RootState, Windows};
use serde::{Deserialize, Serialize};

use crate::host::{Line, Result, Space};

/// The line that all interrupt pins share.
pub const INTERRUPT_LINE: u8 = 11;

/// The subsystem vendor ID and subsystem ID that QEMU gives its devices, and Tandem too.
pub(crate) const SUBSYSTEM: (u16, u16) = (0x1af4, 0x1100);

/// What a BAR decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarKind {
    /// I/O ports.
    Ports,
    /// Memory below 4 GiB.
    Memory32,
    /// Prefetchable memory at a 64-bit address. It also uses the next BAR's register.
    Memory64,
}

/// A base address register.
#[derive(Clone, Copy, Debug)]
pub struct Bar {
    /// The BAR's number, 0 to 5.
    pub index: usize,
    /// What it decodes.
    pub kind: BarKind,
    /// The size in bytes, a power of two.
    pub size: u64,
}

impl Bar {
    fn space(&self) -> Space {
        if self.kind == BarKind::Ports { Space::Ports } else { Space::Memory }
    }
}

/// The part of a configuration space that never changes.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// The vendor ID and the device ID.
    pub id: (u16, u16),
    /// The subsystem vendor ID and the subsystem ID.
    pub subsystem: (u16, u16),
    /// Class and subclass.
    pub class: u16,
    /// The revision ID.
    pub revision: u8,
    /// The BARs in use.
    pub bars: Vec<Bar>,
    /// The BAR that holds the MSI-X table, and the number of vectors.
    pub msix: Option<(u8, u16)>,
    /// The body of each vendor-specific capability, without its first three bytes (ID, next pointer
    /// and length). They follow the MSI-X capability.
    pub vendor_capabilities: Vec<Vec<u8>>,
    /// Whether it interrupts on INTA# while MSI-X is off.
    pub has_interrupt_pin: bool,
}

/// The bits in configuration space that decide whether a function may interrupt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Control {
    /// The command register's bus master bit.
    pub bus_master: bool,
    /// MSI-X's enable bit.
    pub msix_enabled: bool,
    /// MSI-X's function mask.
    pub function_masked: bool,
    /// The command register's interrupt disable bit.
    pub intx_disabled: bool,
}

/// A device on the bus.
pub trait Function: Send + Sync {
    /// The function's IDs, BARs and capabilities. The root calls this once.
    fn describe(&self) -> Description;
    /// Passes on the current control bits, after configuration space was written or restored.
    fn set_control(&self, control: Control) -> Result;
    /// Gives a function with an interrupt pin its line. The root calls this once.
    fn connect_pin(&self, _line: Line) {}
    /// Lets the function put its own registers into `data`, which was read from configuration space.
    fn read_config(&self, _offset: usize, _data: &mut [u8]) -> Result {
        Ok(())
    }
    /// Shows the function each write to configuration space.
    fn write_config(&self, _offset: usize, _data: &[u8]) -> Result {
        Ok(())
    }
    /// BAR `bar` is now mapped at `address`, or unmapped. A move is an unmap followed by a map.
    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result;
    /// Reads from a BAR, under the rules of [`crate::bus::Device::read`].
    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result;
    /// Writes to a BAR, under the rules of [`crate::bus::Device::write`].
    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result;
}

//! PCI bus 0. The root owns each function's configuration space, and tells the function only
//! what follows from it: where its BARs are, and whether it may interrupt.

mod config;
mod msix;
mod root;
pub(crate) mod vectors;

use msix::Gate;
pub(crate) use msix::MsixTable;
pub use root::{CONFIG_PORTS, NoRoom, Root, RootState, Windows};

use crate::bus::Space;
use crate::host::Result;

/// What a BAR decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarKind {
    /// I/O ports.
    Ports,
    /// Memory below 4 GiB.
    Memory32,
    /// Prefetchable memory anywhere. It takes the next BAR's register too.
    Memory64,
}

/// A base address register.
#[derive(Clone, Copy, Debug)]
pub struct Bar {
    /// 0 to 5.
    pub index: usize,
    /// What it decodes.
    pub kind: BarKind,
    /// A power of two.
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
    /// Vendor and device.
    pub id: (u16, u16),
    /// Subsystem vendor and subsystem.
    pub subsystem: (u16, u16),
    /// Class and subclass.
    pub class: u16,
    /// Revision.
    pub revision: u8,
    /// The BARs in use.
    pub bars: Vec<Bar>,
    /// The BAR that holds the MSI-X table, and the number of vectors.
    pub msix: Option<(u8, u16)>,
    /// Each from its fourth byte on, after the ID, the link and the length. They follow MSI-X.
    pub vendor_capabilities: Vec<Vec<u8>>,
}

/// The switches in configuration space that bear on interrupts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// The command register's bus master bit.
    pub bus_master: bool,
    /// MSI-X's enable bit.
    pub msix_enabled: bool,
    /// MSI-X's function mask.
    pub function_masked: bool,
}

/// A device on the bus.
pub trait Function: Send + Sync {
    /// Asked once.
    fn describe(&self) -> Description;
    /// The guest changed `control`.
    fn set_control(&self, control: Control) -> Result;
    /// BAR `bar` now answers at `address`, or nowhere. A BAR that moves is first told `None`.
    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result;
    /// As [`crate::bus::Device::read`].
    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result;
    /// As [`crate::bus::Device::write`].
    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result;
}

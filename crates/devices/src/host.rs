//! What devices need from the machine around them.

use std::sync::Arc;

use tandem_link::SharedMemory;
use tandem_os::{EventFlag, OsError};
use tandem_spec::Outcome;

use crate::bus::Space;

/// The result of a device operation. Only a host failure is an error; a guest cannot cause one.
pub type Result<T = ()> = std::result::Result<T, OsError>;

/// A message-signalled interrupt, as the guest programmed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Msi {
    /// The message address, which selects the CPU.
    pub address: u64,
    /// The message data, which selects the interrupt vector on that CPU.
    pub data: u32,
}

/// A KVM interrupt route (GSI), which an irqfd can fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(pub u32);

/// Interrupts the guest.
pub trait Interrupts {
    /// Delivers `msi` now.
    fn send(&self, msi: Msi);
    /// Raises and lowers a legacy interrupt line.
    fn pulse(&self, line: u32);
    /// Allocates an unused route.
    fn new_route(&self) -> Route;
    /// Makes `route` deliver `msi`.
    fn set_route(&self, route: Route, msi: Msi) -> Result;
    /// Attaches `signal` as an irqfd: raising it now fires `route`, and KVM clears it. A signal
    /// that is already raised fires once and stays raised.
    fn attach(&self, route: Route, signal: &EventFlag) -> Result;
    /// Undoes [`Self::attach`]. An interrupt that is in flight is delivered first.
    fn detach(&self, route: Route, signal: &EventFlag) -> Result;
}

/// The guest write that an ioeventfd matches. KVM handles it without an exit to the VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trap {
    /// Ports or memory.
    pub space: Space,
    /// The exact address.
    pub address: u64,
    /// `Some` matches only a 4-byte write of that value. `None` matches any write.
    pub value: Option<u32>,
}

/// Binds guest writes to eventfds.
pub trait Traps {
    /// Registers `signal` as an ioeventfd. Writes that `trap` does not match still reach the
    /// device.
    fn bind(&self, trap: Trap, signal: &EventFlag) -> Result;
    /// Undoes [`Self::bind`].
    fn unbind(&self, trap: Trap, signal: &EventFlag) -> Result;
}

/// Puts host memory into the guest's address space, and takes it away.
pub trait Mapper {
    /// Keeps `memory` alive until it is unmapped.
    fn map(&self, address: u64, memory: &Arc<SharedMemory>) -> Result;
    /// Undoes [`Self::map`].
    fn unmap(&self, address: u64) -> Result;
    /// Frees the host memory behind whole pages of guest RAM, and returns the number of bytes
    /// freed. A range that is not RAM is left alone.
    fn discard(&self, address: u64, length: usize) -> usize;
}

/// Moves the guest's mapping of `memory` when its BAR moves. `None` means unmapped.
pub(crate) fn move_memory(
    host: &dyn Host,
    memory: &Arc<SharedMemory>,
    from: Option<u64>,
    to: Option<u64>,
) -> Result {
    if let Some(address) = from {
        host.unmap(address)?;
    }
    if let Some(address) = to {
        host.map(address, memory)?;
    }
    Ok(())
}

/// Ends the boot.
pub trait Power {
    /// Asks for the boot to end, and returns without waiting. The first call sets the outcome.
    fn shut_down(&self, why: Outcome);
}

/// Everything that a device can ask of the machine.
pub trait Host: Interrupts + Traps + Mapper + Power + Send + Sync {}

impl<T: Interrupts + Traps + Mapper + Power + Send + Sync> Host for T {}

/// Watches eventfds on a thread of its own.
pub trait EventLoop: Send + Sync {
    /// From soon after this call, calls `handler` whenever `flag` is raised. It must not block.
    fn watch(&self, flag: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>);
}

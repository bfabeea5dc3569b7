//! What devices need from the machine around them.

use std::sync::Arc;

use tandem_link::SharedMemory;
use tandem_os::{EventFlag, OsError};
use tandem_spec::Outcome;

use crate::bus::Space;

/// Fails only through the host's fault, never through the guest's.
pub type Result<T = ()> = std::result::Result<T, OsError>;

/// A message-signalled interrupt, as the guest programmed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Msi {
    /// Names the CPU.
    pub address: u64,
    /// Names the CPU's vector.
    pub data: u32,
}

/// A KVM interrupt route (GSI), which an irqfd can fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(pub u32);

/// Interrupts the guest.
pub trait Interrupts {
    /// Delivers `msi` now.
    fn send(&self, msi: Msi);
    /// Gives an edge on a legacy line.
    fn pulse(&self, line: u32);
    /// A route that nobody else has.
    fn new_route(&self) -> Route;
    /// Makes `route` deliver `msi`.
    fn set_route(&self, route: Route, msi: Msi) -> Result;
    /// From now on, raising `signal` fires `route` and lowers it. A signal that is already
    /// raised fires once and stays raised.
    fn attach(&self, route: Route, signal: &EventFlag) -> Result;
    /// Undoes [`Self::attach`], after delivering what was on its way.
    fn detach(&self, route: Route, signal: &EventFlag) -> Result;
}

/// A guest write that raises a signal with no help from the VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trap {
    /// Ports or memory.
    pub space: Space,
    /// The exact address.
    pub address: u64,
    /// A 4-byte write of this value alone, or any write.
    pub value: Option<u32>,
}

/// Binds guest writes to eventfds.
pub trait Traps {
    /// Writes that `trap` does not match still reach the device.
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
    /// Frees the memory behind whole pages of RAM, and says how many bytes that was. Any other range stays.
    fn discard(&self, address: u64, length: usize) -> usize;
}

/// Follows a BAR that holds `memory` from one place, or none, to another.
pub(crate) fn move_memory(
    host: &dyn Host,
    memory: &Arc<SharedMemory>,
    from: Option<u64>,
    to: Option<u64>,
) -> Result {
    from.map_or(Ok(()), |address| host.unmap(address))?;
    to.map_or(Ok(()), |address| host.map(address, memory))
}

/// Ends the boot.
pub trait Power {
    /// The first call decides; it returns without waiting.
    fn shut_down(&self, why: Outcome);
}

/// All of the above.
pub trait Host: Interrupts + Traps + Mapper + Power + Send + Sync {}

impl<T: Interrupts + Traps + Mapper + Power + Send + Sync> Host for T {}

/// Watches eventfds on a thread of its own.
pub trait EventLoop: Send + Sync {
    /// From soon after this call, calls `handler` whenever `flag` is raised. It must not block.
    fn watch(&self, flag: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>);
}

//! What devices need from the machine around them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_link::SharedMemory;
use tandem_os::{EventFlag, OsError};
use tandem_spec::Outcome;

/// The result of a device operation. Only a host failure is an error; a guest cannot cause one.
pub type Result<T = ()> = std::result::Result<T, OsError>;

/// The guest's two address spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// I/O ports.
    Ports,
    /// Physical memory.
    Memory,
}

/// A message-signalled interrupt, as the guest programmed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Msi {
    /// The message address, which selects the CPU.
    pub address: u64,
    /// The message data, which selects the interrupt vector on that CPU.
    pub data: u32,
}

impl Msi {
    /// Whether its destination is physical and no broadcast. KVM delivers the others of an irqfd
    /// later, from a work queue, if it has no quick way to find their CPUs.
    pub(crate) fn names_one_cpu(self) -> bool {
        const FIXED_BITS_AND_MODE: u64 = 0xffff_ffff_fff0_0004;
        self.address & FIXED_BITS_AND_MODE == 0xfee0_0000 && self.address >> 12 & 0xff != 0xff
    }
}

/// A KVM interrupt route (GSI), which an irqfd can fire. The first ones belong to the IOAPIC's pins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(pub u32);

/// A device's wire to an interrupt line. A call sets it high or low.
pub type Line = Arc<dyn Fn(bool) + Send + Sync>;

/// Interrupts the guest.
pub trait Interrupts {
    /// Delivers `msi` now.
    fn send(&self, msi: Msi);
    /// Makes the boot CPU leave the guest and look at the PIC's output.
    fn wake_boot_cpu(&self);
    /// Allocates an unused route.
    fn new_route(&self) -> Route;
    /// Makes `route` deliver `msi`.
    fn set_route(&self, route: Route, msi: Msi) -> Result;
    /// Attaches each as an irqfd: raising its signal now sends its message, and KVM clears it. A signal
    /// that is already raised fires once and stays raised. It stops the vCPUs meanwhile.
    fn attach(&self, irqfds: &[(Route, Msi, &EventFlag)]) -> Result;
    /// The same for a signal that is raised. It is quick and stops no vCPU, but may fire after the call.
    fn attach_raised(&self, route: Route, msi: Msi, signal: &EventFlag) -> Result;
    /// Undoes an attach. An interrupt that is in flight is delivered first.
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

/// See [`EventLoop::stand_in`].
pub type Rewatch = Box<dyn Fn() + Send>;

/// Watches eventfds and timers on a thread of its own.
pub trait EventLoop: Send + Sync {
    /// From soon after this call, calls `handler` whenever `flag` is raised. It must not block.
    fn watch(&self, flag: Arc<EventFlag>, handler: Box<dyn FnMut() + Send>);
    /// Watches the flag of an irqfd, which needs the loop only while it is detached. When `handler`
    /// returns false, the loop ignores the flag until the returned function is called.
    fn stand_in(&self, flag: Arc<EventFlag>, handler: Box<dyn Fn() -> bool + Send>) -> Rewatch;
    /// A timer that is not set.
    fn new_timer(&self) -> Result<Box<dyn Timer>>;
}

/// An alarm on the host's monotonic clock. Times are in nanoseconds.
pub trait Timer: Send + Sync {
    /// The clock's time.
    fn now(&self) -> u64;
    /// Replaces the alarm, also one that has gone off. `None` turns it off.
    fn set(&self, at: Option<u64>) -> Result;
    /// Has the event loop call `handler` for as long as the alarm has gone off. An error ends the
    /// boot.
    fn watch(&self, handler: Box<dyn Fn() -> Result + Send>);
}

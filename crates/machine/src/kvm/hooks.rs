//! How a debugger, a checker or a fault gets at the vCPUs of a boot.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::gate::Gate;
use super::physical::PhysicalMemory;
use crate::arch::Registers;
use crate::debug::Stops;

/// Called on a vCPU's thread after each access that a device has served, before the guest goes on.
/// The first argument reads the vCPU's registers.
pub type AccessHook =
    Arc<dyn Fn(&mut dyn FnMut() -> Option<Registers>, PhysicalMemory) + Send + Sync>;

/// Who watches the vCPUs of a boot.
#[derive(Clone, Default)]
pub struct Hooks {
    /// With these, the vCPUs wait for a debugger at the start and at a crash.
    pub stops: Option<Arc<Stops>>,
    /// For finding the instruction behind an access.
    pub after_access: Option<AccessHook>,
    /// While this is set, no vCPU enters the guest. See [`Boot::hold`](crate::Boot::hold).
    pub is_held: Arc<AtomicBool>,
    /// For stalling the vCPUs.
    pub gate: Arc<Gate>,
}

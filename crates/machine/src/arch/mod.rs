//! The interface to architecture-specific code. The rest of the crate uses only the names that are
//! listed here, and nothing behind them imports from `kvm`. Another architecture would provide the
//! same names.

mod x86;

pub(crate) use x86::board::{Board, BoardSnapshot, detect_panic_reset};
pub(crate) use x86::cpuid::Cpuid;
pub use x86::debug::BREAKPOINT;
pub(crate) use x86::debug::{debug_stop, debug_support, port_read, set_debug};
pub(crate) use x86::halt_guard::{wake, wake_period};
pub(crate) use x86::host::{
    PAGING_SETTINGS, can_disable_idle_exits, expedites_detaches, shadows_page_tables,
    virtualization,
};
pub(crate) use x86::layout::{LEGACY_LINES, UNUSED_PAGE};
pub(crate) use x86::loader::{Kernel, firmware_archive, module_files};
pub(crate) use x86::platform::Platform;
#[cfg(test)]
pub(crate) use x86::platform::create_local_apics;
pub use x86::registers::Registers;
pub(crate) use x86::registers::set_tsc;
pub use x86::state::VcpuState;
pub(crate) use x86::vcpu::{
    VcpuDevices, announce_pause, cannot_run, may_hold_interrupt, registers_at_access, tsc_khz,
};
pub use x86::view::{Activity, VcpuView};

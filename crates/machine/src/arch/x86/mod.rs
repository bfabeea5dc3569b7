//! The x86-64 machine: a PC that boots a kernel directly, without firmware.

mod acpi;
pub(super) mod board;
pub(super) mod cpuid;
pub(super) mod debug;
mod entry;
mod firmware;
pub(super) mod halt_guard;
pub(super) mod host;
pub(super) mod layout;
pub(super) mod loader;
mod mp_table;
mod places;
pub(super) mod platform;
pub(super) mod registers;
pub(super) mod state;
mod tables;
pub(super) mod vcpu;
pub(super) mod view;

//! Says where a guest's vCPUs are and what its links wait for, and writes core files.
//!
//! The guest's memory, its registers and its ELF file are all untrusted, so each walk has a limit.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it.
mod boot_log;
mod core_file;
mod links;
mod vcpus;

mod fault;
mod unwind;

mod modules;

mod image;
mod paging;

pub use boot_log::boot_log;
pub use core_file::write_core;
pub use fault::{Fault, was_reset_by_kvm};
pub use image::{Image, LazyImage};
pub use links::{Held, LinkView};
pub use paging::{AddressSpace, Memory};
pub use unwind::backtrace;
pub use vcpus::{describe_crash, describe_vcpus};

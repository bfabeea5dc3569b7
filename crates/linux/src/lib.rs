//! Builds Tandem's Linux guest from sources that are embedded here, and makes an initramfs for a
//! distribution's kernel. Results are kept in a [`Cache`].
//!
//! Nothing here starts a thread, so a caller can still enter a sandbox afterwards.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod kernel;

mod kbuild;

mod module_symbols;

pub mod distribution;

mod initramfs;

mod busybox;

mod sources;

mod apt;

mod context;

mod cache;
mod compression;
pub mod config;
mod embedded;
pub mod tools;

mod files;

pub use cache::{Cache, CacheEntry};
pub use compression::Compression;
pub use context::{BuildContext, Progress, Silent};
pub use kernel::KernelBuild;

//! A PC without firmware, on KVM: it loads a kernel, wires up the devices and runs them.
//!
//! All that is particular to x86 is in `x86/`. This crate is internal to `tandem-vmm` and has no
//! stable interface.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Tandem runs on x86-64 Linux");

mod assembly;
mod config;
mod error;
mod event_loop;
mod input;
mod kvm;
mod machine;
mod memory;
mod run;
mod share;
mod stats;
mod trace;
mod tuning;
mod x86;

pub use assembly::AgentPorts;
pub use config::{Config, IvshmemConfig, LinkConfig, Meeting};
pub use error::Error;
pub use kvm::support::{Capability, Virtualization, capabilities, virtualization};
pub use machine::Machine;
pub use memory::{MemoryStats, PageFaults};
pub use run::Ending;
pub use share::ShareConfig;
pub use stats::Stats;
pub use trace::Trace;
pub use tuning::{HostFacts, Tuning, Wishes};

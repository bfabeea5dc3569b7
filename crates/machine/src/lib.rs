//! One boot of a PC without firmware, on KVM.
//!
//! A [`BootPlan`] is made once for a guest, and checks all its options. Each [`Boot`] made from it
//! has its own VM, RAM, vCPU threads and devices, and lasts from one reset to the next. A boot only
//! borrows the guest's links and console.
//!
//! This crate is internal to `tandem-vmm` and has no stable interface.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Tandem runs on x86-64 Linux");

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod boot;

mod stats;

mod devices;

mod plan;

mod preflight;

mod event_loop;

mod tuning;

mod kvm;

mod arch;

mod debug;
mod input;
mod memory;
mod share;
mod status;
mod virtualization;

pub use arch::{Activity, BREAKPOINT, Registers, VcpuState, VcpuView};
pub use boot::{Boot, BootCheckpoint};
pub use debug::{DebugSupport, Motion, Stop, Stops, Trigger, WATCHES, Watch};
pub use devices::{AgentPorts, BootResources, DevicesSnapshot, MailboxEnd};
pub use kvm::gate::Gate;
pub use kvm::hooks::{AccessHook, Hooks};
pub use kvm::physical::PhysicalMemory;
pub use kvm::support::{Capability, capabilities, virtualization};
pub use kvm::vcpu::{Answer, Command};
pub use memory::{MemoryStats, PageFaults, Pages, unmap_idle_code};
pub use plan::{BootPlan, RemotePlan};
pub use preflight::{NO_AGENT, check_files, grants, input_files, is_linux, missing_kvm, try_load};
pub use stats::Stats;
pub use tandem_devices::unanswered::Unanswered;
pub use tuning::HostFacts;
pub use virtualization::Virtualization;

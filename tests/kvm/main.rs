//! Tests with freestanding guests, which run on any KVM.

mod bad_input;
mod boot;
mod broker;
mod checkpoints;
mod command_line;
mod console;
mod contract;
mod control;
mod doctor_command;
mod ending;
mod expect;
mod faults;
mod guest_command;
mod hostile;
mod ivshmem;
mod library;
mod link;
mod pair_command;
mod pci;
mod peer_command;
mod pingpong_command;
mod planted_bugs;
mod queue;
mod repeat;
mod reports;
mod restart;
mod rpmsg;
mod sandbox;
#[path = "../support/mod.rs"]
mod support;
mod system;
mod system_file;
mod trace;
mod traffic;
mod tuning;

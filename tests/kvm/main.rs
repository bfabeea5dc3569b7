//! Tests with freestanding guests, which run on any KVM.

mod bad_input;
mod boot;
mod commands;
mod console;
mod contract;
mod ending;
mod link;
mod pci;
#[path = "../support/mod.rs"]
mod support;
mod traffic;

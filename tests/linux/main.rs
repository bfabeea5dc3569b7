//! Tests with Linux guests. They need a KVM that can boot Linux and the kernels that
//! `scripts/test` prepares, so a plain `cargo test` lists them as ignored.

mod boot;
mod checker;
mod checkpoints;
mod console;
mod driver;
mod environment;
mod exec;
mod faults;
mod findings;
mod init;
mod kernel;
mod loop_guard;
mod options;
mod ordinary_user;
mod pair;
mod programs;
mod remoteproc;
mod rpmsg_attach;
mod share;
mod shell;
mod smoke;
mod stock;
#[path = "../support/mod.rs"]
mod support;
mod system;
mod tuning;
mod verdict;

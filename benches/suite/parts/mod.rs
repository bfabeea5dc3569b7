//! The benchmarks.

mod latency;
mod linux;
mod queue;
pub mod scale;
mod start;
mod swap;
mod sweeps;

use crate::Result;
use crate::report::Section;
use crate::runner::Runner;

pub type Job = fn(&Runner, &mut Section) -> Result;

#[derive(Clone, Copy)]
pub enum Place {
    /// Any KVM will do.
    Here,
    /// It needs a KVM that boots Linux.
    Linux,
    /// It starts emulated hosts itself.
    OwnHosts,
}

pub struct Part {
    pub name: &'static str,
    pub title: &'static str,
    pub place: Place,
    pub run: Job,
}

const fn part(name: &'static str, place: Place, run: Job, title: &'static str) -> Part {
    Part { name, title, place, run }
}

#[rustfmt::skip]
pub const ALL: &[Part] = &[
    part("floor", Place::Here, latency::floor, "Round trips beside the floor and QEMU"),
    part("table", Place::Here, latency::table, "Round trips by halt polling"),
    part("low-latency", Place::Here, latency::low_latency, "--low-latency beside the defaults"),
    part("sandbox", Place::Here, latency::sandbox, "Round trips with and without the sandbox"),
    part("doorbell", Place::Here, latency::doorbell, "A doorbell's cost to the sender"),
    part("sweep-channels", Place::Here, sweeps::channels, "Round trips by channels in use"),
    part("sweep-placement", Place::Here, sweeps::placement, "Round trips by pinning and load"),
    part("sweep-gap", Place::Here, sweeps::gap, "Round trips by the gap between them"),
    part("sweep-pairs", Place::Here, sweeps::pairs, "Round trips of many pairs on the same CPUs"),
    part("start", Place::Here, start::probe, "Start and size of two probe guests"),
    part("scale", Place::Here, scale::ten_times, "Time and memory at ten times the usual size"),
    part("queue-latency", Place::Here, queue::latency, "The queue beside polling and interrupts"),
    part("queue-stream", Place::Here, queue::stream, "The queue's throughput"),
    part("queue-load", Place::Here, queue::load, "The queue by policy and offered load"),
    part("queue-idle", Place::Here, queue::idle, "The queue by poll_stop_idle, and at rest"),
    part("linux-start", Place::Linux, start::linux, "Start and size of a Linux guest"),
    part("linux-table", Place::Linux, linux::table, "The Linux module by halt polling"),
    part("linux-doorbell", Place::Linux, linux::doorbell, "The Linux module by kind of doorbell"),
    part("linux-wake-up", Place::Linux, linux::wake_up, "Round trips between Linux programs"),
    part("swap-work", Place::OwnHosts, swap::work, "Asynchronous page faults: work done"),
    part("swap-speed", Place::OwnHosts, swap::speed, "Asynchronous page faults by swap speed"),
    part("swap-pingpong", Place::OwnHosts, swap::pingpong, "Round trips under swap pressure"),
];

/// What an emulated host is started for.
pub fn job(name: &str) -> Option<Job> {
    let parts = ALL.iter().map(|part| (part.name, part.run));
    parts.chain(swap::JOBS).find(|job| job.0 == name).map(|job| job.1)
}

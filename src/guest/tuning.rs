//! The builder's settings for latency and memory. docs/tuning.md says when each pays.

use std::time::Duration;

use tandem_spec::Tuning;
use tandem_spec::values::CpuList;

use super::{Builder, Guest};

impl Builder {
    /// Chooses the quickest settings that the host can afford at the start; [`Guest::tuning`] says
    /// which. What the methods below set wins over it.
    pub fn low_latency(mut self, is_on: bool) -> Self {
        self.spec.tuning.low_latency = is_on;
        self
    }

    /// Pins vCPU 0 to the first of these host CPUs, vCPU 1 to the second, and so on. If there are more
    /// vCPUs, the list repeats. The event loop runs on the CPUs that are left over, or on all if none is.
    pub fn pin(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.spec.tuning.pin = Some(CpuList(cpus.into_iter().collect()));
        self
    }

    /// How long KVM polls for an interrupt before a halted vCPU sleeps, up to a second. The host
    /// decides by default.
    pub fn host_halt_poll(mut self, time: Duration) -> Self {
        self.spec.tuning.host_halt_poll = Some(time);
        self
    }

    /// Tells the guest that its CPUs are its own, so that it polls before it halts. Off by default.
    pub fn guest_halt_poll(mut self, is_on: bool) -> Self {
        self.spec.tuning.guest_halt_poll = Some(is_on);
        self
    }

    /// Whether HLT and PAUSE leave the guest, as by default. Without, an idle vCPU keeps its host CPU.
    pub fn idle_exits(mut self, is_on: bool) -> Self {
        self.spec.tuning.idle_exits = Some(is_on);
        self
    }

    /// Lets the event loop poll under load, as an adaptive queue does. It serves
    /// [`Mode::Simple`](crate::Mode::Simple), and is off by default.
    pub fn poll_events(mut self, is_on: bool) -> Self {
        self.spec.tuning.poll_events = Some(is_on);
        self
    }

    /// Allocates all of the guest's RAM at the start, not at its first use. Off by default.
    pub fn prefault(mut self, is_on: bool) -> Self {
        self.spec.tuning.prefault = Some(is_on);
        self
    }

    /// Whether the guest's RAM is on transparent huge pages. The host decides by default.
    pub fn huge_pages(mut self, is_on: bool) -> Self {
        self.spec.tuning.huge_pages = Some(is_on);
        self
    }

    /// Keeps the shared memory of each link out of swap. It counts against `ulimit -l`.
    pub fn lock_shm(mut self, is_on: bool) -> Self {
        self.spec.tuning.lock_shm = is_on;
        self
    }

    /// Lets the guest run other threads while a page comes back from the host's swap. On by default
    /// where KVM can.
    pub fn async_pf(mut self, is_on: bool) -> Self {
        self.spec.tuning.async_pf = Some(is_on);
        self
    }

    /// Gives the memory that a Linux guest frees back to the host. On by default, but not with
    /// [`low_latency`](Self::low_latency) or [`prefault`](Self::prefault).
    pub fn balloon(mut self, is_on: bool) -> Self {
        self.spec.tuning.balloon = Some(is_on);
        self
    }
}

impl Guest {
    /// How this guest is tuned.
    pub fn tuning(&self) -> &Tuning {
        &self.shared.tuning
    }
}

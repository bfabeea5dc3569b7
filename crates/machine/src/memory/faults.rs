//! Measures how long a guest waits for the host's swap. KVM reports asynchronous page faults only
//! through two tracepoints.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use perf_event::data::Record;
use perf_event::events::Tracepoint;
use perf_event::{Builder, SampleFlag, Sampler};
use serde::Serialize;
use tandem_os::{EventFlag, OsError, Role, Worker};
use tandem_sandbox::{Access, Grant};

const SWAPS: &str = "/proc/swaps";
const TRACEPOINTS: &str = "/sys/kernel/tracing/events/kvm";
/// A ring of this size, drained this often, keeps up with 25,000 faults a second on each vCPU.
const RING_BYTES: usize = 64 << 10;
const DRAIN_EVERY: Duration = Duration::from_millis(50);
/// KVM has at most 64 faults in flight for each vCPU. If this many seem unfinished, their
/// completion records were lost.
const MAX_IN_FLIGHT: usize = 8192;

/// The page faults for which the guest had to wait for the host's swap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PageFaults {
    /// The number of faults that have completed.
    pub count: u64,
    /// The shortest wait, from the fault until the vCPU had the page.
    pub least_wait_ns: u64,
    /// The longest wait.
    pub greatest_wait_ns: u64,
    /// The sum of all waits. Waits that overlap each count in full.
    pub total_wait_ns: u64,
}

#[derive(Default)]
struct State {
    /// Two samplers for each vCPU: one for the start of a fault, and one for its completion.
    samplers: Vec<[Sampler; 2]>,
    /// The start time of each fault in flight, by KVM's token for it.
    began: HashMap<u64, u64>,
    faults: Option<PageFaults>,
}

pub(crate) struct FaultClock {
    tracepoints: [u64; 2],
    state: Mutex<State>,
}

fn can_time() -> bool {
    let has_swap = || std::fs::read_to_string(SWAPS).is_ok_and(|table| table.lines().count() > 1);
    std::path::Path::new(TRACEPOINTS).exists() && has_swap()
}

impl FaultClock {
    /// What [`Self::new`] needs in a sandbox.
    pub(crate) fn grants() -> impl Iterator<Item = Grant> {
        let grants =
            [Grant(SWAPS.into(), Access::Read), Grant(TRACEPOINTS.into(), Access::Tracepoints)];
        can_time().then_some(grants).into_iter().flatten()
    }

    /// Returns `None` if the host has no swap, or the tracepoints cannot be read.
    pub(crate) fn new() -> Option<Arc<Self>> {
        if !can_time() {
            return None;
        }
        let id = |name| {
            let path = format!("{TRACEPOINTS}/kvm_async_pf_{name}/id");
            std::fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        let tracepoints = [id("not_present")?, id("ready")?];
        Some(Arc::new(Self { tracepoints, state: Mutex::default() }))
    }

    /// Starts a thread that drains the samplers until the worker is dropped.
    pub(crate) fn start(self: &Arc<Self>) -> Result<Worker, OsError> {
        let clock = self.clone();
        Worker::spawn("tandem-faults", Role::Plain, move |stop| {
            while EventFlag::wait_for_any([stop], Some(Instant::now() + DRAIN_EVERY)) == 0 {
                clock.read();
            }
        })
    }

    /// Starts sampling a vCPU's thread. Without permission to trace, this does nothing.
    pub(crate) fn watch(&self, thread: nix::unistd::Pid) {
        let open = |id| {
            let mut builder = Builder::new(Tracepoint::with_id(id));
            builder.include_kernel().sample(SampleFlag::TIME | SampleFlag::RAW).sample_period(1);
            builder.observe_pid(thread.as_raw()).enabled(true).build()?.sampled(RING_BYTES)
        };
        if let [Ok(begins), Ok(ends)] = self.tracepoints.map(open) {
            let mut state = self.state.lock();
            state.samplers.push([begins, ends]);
            state.faults.get_or_insert_default();
        }
    }

    /// The faults so far.
    pub(crate) fn read(&self) -> Option<PageFaults> {
        let State { samplers, began, faults } = &mut *self.state.lock();
        let faults = faults.as_mut()?;
        for [begins, ends] in samplers {
            // Drain completions before starts, so that the start of each completed fault is known.
            let ended = drain(ends);
            began.extend(drain(begins));
            for (token, end) in ended {
                if let Some(start) = began.remove(&token) {
                    faults.add(end.saturating_sub(start));
                }
            }
        }
        if began.len() > MAX_IN_FLIGHT {
            began.clear();
        }
        Some(faults.clone())
    }
}

impl PageFaults {
    /// Counts the faults of `other` here too.
    pub(crate) fn merge(&mut self, other: &Self) {
        if other.count > 0 && (self.count == 0 || other.least_wait_ns < self.least_wait_ns) {
            self.least_wait_ns = other.least_wait_ns;
        }
        self.greatest_wait_ns = self.greatest_wait_ns.max(other.greatest_wait_ns);
        self.total_wait_ns = self.total_wait_ns.saturating_add(other.total_wait_ns);
        self.count += other.count;
    }

    fn add(&mut self, wait: u64) {
        self.merge(&Self {
            count: 1,
            least_wait_ns: wait,
            greatest_wait_ns: wait,
            total_wait_ns: wait,
        });
    }
}

/// Empties the sampler, and returns each record's token and timestamp.
fn drain(sampler: &mut Sampler) -> Vec<(u64, u64)> {
    let mut found = Vec::new();
    while let Some(record) = sampler.next_record() {
        if let Ok(Record::Sample(sample)) = record.parse_record() {
            // The token follows the fields that all tracepoints have.
            let token = sample.raw().and_then(|raw| raw.get(8..)?.first_chunk().copied());
            found.extend(token.map(u64::from_ne_bytes).zip(sample.time()));
        }
    }
    found
}

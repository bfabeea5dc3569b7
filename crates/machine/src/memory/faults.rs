//! Times a guest's waits for swap. KVM tells of them only through two tracepoints.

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
/// Together these keep up with 25,000 faults a second on each vCPU.
const RING_BYTES: usize = 64 << 10;
const DRAIN_EVERY: Duration = Duration::from_millis(50);
/// KVM has 64 faults of a vCPU in flight. Any more have lost their ends.
const MOST_IN_FLIGHT: usize = 8192;

/// The page faults for which the guest had to wait for the host's swap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PageFaults {
    /// Those that are over.
    pub count: u64,
    /// From the fault until the vCPU had the page.
    pub least_wait_ns: u64,
    /// The same.
    pub greatest_wait_ns: u64,
    /// Waits that overlap each count in full.
    pub total_wait_ns: u64,
}

#[derive(Default)]
struct State {
    /// For each vCPU: faults that begin, and faults that end.
    samplers: Vec<[Sampler; 2]>,
    /// By KVM's token.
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

    /// `None` where there is nothing to time, or no way to.
    pub(crate) fn new() -> Option<Arc<Self>> {
        can_time().then_some(())?;
        let id = |name| {
            let path = format!("{TRACEPOINTS}/kvm_async_pf_{name}/id");
            std::fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        let tracepoints = [id("not_present")?, id("ready")?];
        Some(Arc::new(Self { tracepoints, state: Mutex::default() }))
    }

    /// Keeps up with the kernel until the worker is dropped.
    pub(crate) fn start(self: &Arc<Self>) -> Result<Worker, OsError> {
        let clock = self.clone();
        Worker::spawn("tandem-faults", Role::Plain, move |stop| {
            while EventFlag::wait_for_any([stop], Some(Instant::now() + DRAIN_EVERY)) == 0 {
                clock.read();
            }
        })
    }

    /// Call with each vCPU's thread. Without the right to trace, it does nothing.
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
            // Ends first, so that each one's beginning is there.
            let ended = drain(ends);
            began.extend(drain(begins));
            let wait = |(token, at): (u64, u64)| Some(at.saturating_sub(began.remove(&token)?));
            ended.into_iter().filter_map(wait).for_each(|wait| faults.add(wait));
        }
        if began.len() > MOST_IN_FLIGHT {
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

/// Each record's token and time.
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

//! Decides a guest's latency and memory settings from the request and the host's state.

mod facts;

use std::time::Duration;

pub use facts::HostFacts;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use tandem_devices::host::{self};
use tandem_os::Context;
use tandem_spec::{Error, Tuning, TuningRequest};

/// KVM takes the halt-polling time as 32 bits of nanoseconds, so it is limited.
const LONGEST_HALT_POLL: Duration = Duration::from_secs(1);
/// KVM stops polling as soon as another task wants the CPU, so a long poll delays no other task.
const LOW_LATENCY_HALT_POLL: Duration = Duration::from_millis(2);

/// The guest that is to be tuned.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub(crate) cpus: usize,
    pub(crate) memory: u64,
    /// Whether the guest's interrupts go through the event loop.
    pub(crate) has_busy_event_loop: bool,
}

pub(crate) fn decide(
    request: &TuningRequest,
    needs: Needs,
    host: &HostFacts,
) -> Result<Tuning, Error> {
    let Needs { cpus, memory, has_busy_event_loop } = needs;
    check(request, host).map_err(Error::config)?;
    let (vcpus, event_loop) = request.pinned_cpus().split_at(cpus.min(request.pinned_cpus().len()));
    let is_low_latency = request.low_latency;
    let not_dedicated = if is_low_latency { why_not_dedicated(request, needs, host) } else { None };
    let is_dedicated = is_low_latency && not_dedicated.is_none();
    let has_room = is_low_latency && host.available_memory().is_some_and(|free| free / 4 >= memory);
    let prefault = request.prefault.unwrap_or(has_room);
    let longer_poll = (is_low_latency && host.can_set_halt_poll).then_some(LOW_LATENCY_HALT_POLL);

    let mut tuning = Tuning::default();
    tuning.vcpu_cpus = vcpus.iter().cycle().take(cpus).copied().collect();
    tuning.event_loop_cpus = if event_loop.is_empty() { vcpus } else { event_loop }.into();
    tuning.host_halt_poll_ns =
        request.host_halt_poll.or(longer_poll).and_then(|time| time.as_nanos().try_into().ok());
    tuning.guest_halt_poll = request.guest_halt_poll.unwrap_or(is_dedicated);
    tuning.idle_exits = request.idle_exits.unwrap_or(!is_dedicated || !host.can_disable_idle_exits);
    tuning.prefault = prefault;
    tuning.huge_pages = request.huge_pages.or((has_room && host.has_huge_pages()).then_some(true));
    tuning.poll_events = request
        .poll_events
        .unwrap_or_else(|| is_low_latency && has_busy_event_loop && host.spare_cpus() > cpus);
    tuning.lock_shm = request.lock_shm;
    tuning.async_pf = request.async_pf.unwrap_or(host.has_async_pf);
    tuning.balloon = request.balloon.unwrap_or(!is_low_latency && !prefault);
    tuning.not_dedicated = not_dedicated;
    Ok(tuning)
}

/// The paths that [`decide`] reads for `request`, which a sandbox must allow.
pub(crate) fn host_files(request: &TuningRequest) -> &'static [&'static str] {
    if request.low_latency || request.huge_pages.is_some() { &facts::FILES } else { &[] }
}

fn check(request: &TuningRequest, host: &HostFacts) -> Result<(), String> {
    if let Some(cpu) = request.pinned_cpus().iter().find(|&&cpu| !may_run_on(cpu)) {
        return Err(format!(
            "cannot pin to CPU {cpu}: it is offline, or outside this process's cpuset"
        ));
    }
    if let Some(time) = request.host_halt_poll.filter(|&time| time > LONGEST_HALT_POLL) {
        return Err(format!("the host polls for at most {LONGEST_HALT_POLL:?}, not {time:?}"));
    }
    let lacking = if request.host_halt_poll.is_some() && !host.can_set_halt_poll {
        "a halt-polling time for each VM"
    } else if request.idle_exits == Some(false) && !host.can_disable_idle_exits {
        "a way to turn HLT exits off"
    } else if request.huge_pages == Some(true) && !host.has_huge_pages() {
        "transparent huge pages"
    } else if request.async_pf == Some(true) && !host.has_async_pf {
        "asynchronous page faults"
    } else {
        return Ok(());
    };
    Err(format!("this host lacks {lacking}; leave that option out"))
}

/// A guest that polls never gives its CPU up. So it may poll only if the user has pinned it to CPUs
/// of its own, and the host is idle.
fn why_not_dedicated(
    request: &TuningRequest,
    needs: Needs,
    host: &HostFacts,
) -> Option<&'static str> {
    let is_repeated = |(at, cpu): (usize, &usize)| request.pinned_cpus()[..at].contains(cpu);
    if !host.is_hardware {
        Some("that pays only on hardware KVM")
    } else if request.pinned_cpus().len() < needs.cpus + usize::from(needs.has_busy_event_loop)
        || request.pinned_cpus().iter().enumerate().any(is_repeated)
    {
        Some("each vCPU, and in mode simple the event loop, needs to be pinned to a CPU of its own")
    } else if host.spare_cpus() < request.pinned_cpus().len() {
        Some("the host has no CPU to spare")
    } else {
        None
    }
}

/// Whether a thread can be pinned to `cpu`. This tries it, because an isolated CPU is missing from
/// the default affinity mask and can still be pinned to.
fn may_run_on(cpu: usize) -> bool {
    let attempt = std::thread::Builder::new().spawn(move || pin_this_thread(&[cpu]).is_ok());
    attempt.is_ok_and(|thread| thread.join().unwrap_or(false))
}

/// Pins the calling thread to `cpus`. An empty list changes nothing.
pub(crate) fn pin_this_thread(cpus: &[usize]) -> host::Result {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    let filled = cpus.iter().try_for_each(|&cpu| set.set(cpu));
    filled.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)).context("pin a thread")
}

#[cfg(test)]
mod tests {
    use tandem_spec::values::CpuList;

    use super::*;

    const GIB: u64 = 1 << 30;
    const NEEDS: Needs = Needs { cpus: 1, memory: GIB, has_busy_event_loop: false };

    fn low_latency(pin: &[usize], host: &HostFacts) -> Tuning {
        let pin = Some(CpuList(pin.into()));
        decide(&TuningRequest { low_latency: true, pin, ..TuningRequest::default() }, NEEDS, host)
            .unwrap()
    }

    fn this_cpu() -> usize {
        nix::sched::sched_getcpu().unwrap()
    }

    #[test]
    fn a_guest_polls_only_on_hardware_with_a_pin_and_a_cpu_to_spare() {
        let (idle, cpu) = (HostFacts::fake(8, 4 * GIB), this_cpu());
        let chosen = low_latency(&[cpu], &idle);
        assert!(chosen.guest_halt_poll && !chosen.idle_exits && !chosen.poll_events);
        for (pin, host, why) in [
            (&[][..], &idle, "pinned"),
            (&[cpu, cpu], &idle, "pinned"),
            (&[cpu], &HostFacts::fake(0, 4 * GIB), "no CPU to spare"),
            (&[cpu], &HostFacts { is_hardware: false, ..HostFacts::fake(8, GIB) }, "hardware"),
        ] {
            let chosen = low_latency(pin, host);
            assert!(!chosen.guest_halt_poll && chosen.idle_exits && !chosen.poll_events);
            assert!(chosen.to_string().contains(why), "{chosen}");
        }
    }

    #[test]
    fn a_busy_event_loop_polls_with_a_cpu_to_spare_and_shares_none_with_a_polling_guest() {
        let request = TuningRequest {
            low_latency: true,
            pin: Some(CpuList(vec![this_cpu()])),
            ..TuningRequest::default()
        };
        for (spare_cpus, polls) in [(1, false), (2, true)] {
            let needs = Needs { has_busy_event_loop: true, ..NEEDS };
            let chosen = decide(&request, needs, &HostFacts::fake(spare_cpus, GIB)).unwrap();
            assert_eq!((chosen.poll_events, chosen.guest_halt_poll), (polls, false));
        }
    }

    #[test]
    fn memory_is_taken_up_front_only_where_there_is_plenty() {
        let plenty = low_latency(&[], &HostFacts::fake(8, 4 * GIB));
        assert!(plenty.prefault && plenty.huge_pages == Some(true) && !plenty.balloon);
        let scarce = low_latency(&[], &HostFacts::fake(8, 3 * GIB));
        assert!(!scarce.prefault && scarce.huge_pages.is_none() && !scarce.balloon);
    }

    #[test]
    fn a_request_wins_over_low_latency_and_fails_where_the_host_cannot_grant_it() {
        let host = HostFacts { has_async_pf: false, ..HostFacts::fake(8, 64 * GIB) };
        let mut request = TuningRequest { low_latency: true, ..TuningRequest::default() };
        (request.prefault, request.balloon) = (Some(false), Some(true));
        let chosen = decide(&request, NEEDS, &host).unwrap();
        assert!(!chosen.prefault && chosen.balloon && !chosen.async_pf);
        request.async_pf = Some(true);
        let refusal = decide(&request, NEEDS, &host).unwrap_err().to_string();
        assert!(refusal.contains("lacks asynchronous page faults"), "{refusal}");
    }
}

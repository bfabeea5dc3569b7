//! What a machine trades for latency or for memory, and how `low_latency` chooses.

mod facts;

use std::fmt;
use std::time::Duration;

pub use facts::HostFacts;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;
use tandem_devices::host::{self};
use tandem_os::Context;

use crate::Error;

/// KVM takes nanoseconds in 32 bits.
const LONGEST_HALT_POLL: Duration = Duration::from_secs(1);
/// KVM ends a poll as soon as another task wants the CPU, so a long one takes from nobody.
const LOW_LATENCY_HALT_POLL: Duration = Duration::from_millis(2);

/// What the user has asked for. `None` leaves the choice to Tandem. [`Tuning`] explains the fields.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs)]
pub struct Wishes {
    pub low_latency: bool,
    pub pin: Vec<usize>,
    pub host_halt_poll: Option<Duration>,
    pub guest_halt_poll: Option<bool>,
    pub idle_exits: Option<bool>,
    pub prefault: Option<bool>,
    pub huge_pages: Option<bool>,
    pub poll_events: Option<bool>,
    pub lock_shm: bool,
    pub async_pf: Option<bool>,
    pub balloon: Option<bool>,
}

/// The guest that is to be tuned.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub(crate) cpus: usize,
    pub(crate) memory: u64,
    /// Interrupts reach it through the event loop.
    pub(crate) has_busy_event_loop: bool,
}

/// How a guest is tuned. Its text says so in one line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The host CPU of each vCPU; empty if they may move.
    pub vcpu_cpus: Vec<usize>,
    /// The host CPUs of the event loop; empty for any.
    pub event_loop_cpus: Vec<usize>,
    /// How long KVM polls for a halted vCPU's interrupt; `None` for the host's own setting.
    pub host_halt_poll_ns: Option<u32>,
    /// Whether the guest is told that its CPUs are its own, at which Linux polls before it halts.
    pub guest_halt_poll: bool,
    /// Whether HLT and PAUSE leave the guest, as they usually do.
    pub idle_exits: bool,
    /// Whether all RAM is allocated before the guest starts.
    pub prefault: bool,
    /// Whether RAM is on transparent huge pages; `None` for the host's own setting.
    pub huge_pages: Option<bool>,
    /// Whether the event loop polls under load.
    pub poll_events: bool,
    /// Whether the links' shared memory is kept from swap.
    pub lock_shm: bool,
    /// Whether the guest may run another thread while a page comes back from swap.
    pub async_pf: bool,
    /// Whether a Linux guest gives the pages that it frees back to the host.
    pub balloon: bool,
    /// Why `low_latency` did not let the guest poll, if it did not.
    pub not_dedicated: Option<&'static str>,
}

impl Wishes {
    pub(crate) fn decide(&self, needs: Needs, host: &HostFacts) -> Result<Tuning, Error> {
        let Needs { cpus, memory, has_busy_event_loop } = needs;
        self.check(host).map_err(Error::Config)?;
        let (vcpus, event_loop) = self.pin.split_at(cpus.min(self.pin.len()));
        let is_quick = self.low_latency;
        let not_dedicated = is_quick.then(|| self.why_not_dedicated(needs, host)).flatten();
        let is_dedicated = is_quick && not_dedicated.is_none();
        let has_room = is_quick && host.available_memory().is_some_and(|free| free / 4 >= memory);
        let prefault = self.prefault.unwrap_or(has_room);
        let longer_poll = (is_quick && host.can_set_halt_poll).then_some(LOW_LATENCY_HALT_POLL);
        Ok(Tuning {
            vcpu_cpus: vcpus.iter().cycle().take(cpus).copied().collect(),
            event_loop_cpus: if event_loop.is_empty() { vcpus } else { event_loop }.into(),
            host_halt_poll_ns: (self.host_halt_poll.or(longer_poll))
                .and_then(|time| time.as_nanos().try_into().ok()),
            guest_halt_poll: self.guest_halt_poll.unwrap_or(is_dedicated),
            idle_exits: self.idle_exits.unwrap_or(!is_dedicated || !host.can_disable_idle_exits),
            prefault,
            huge_pages: self.huge_pages.or((has_room && host.has_huge_pages()).then_some(true)),
            poll_events: self
                .poll_events
                .unwrap_or_else(|| is_quick && has_busy_event_loop && host.spare_cpus() > cpus),
            lock_shm: self.lock_shm,
            async_pf: self.async_pf.unwrap_or(host.has_async_pf),
            balloon: self.balloon.unwrap_or(!is_quick && !prefault),
            not_dedicated,
        })
    }

    /// What [`Self::decide`] reads.
    pub(crate) fn host_files(&self) -> &'static [&'static str] {
        if self.low_latency || self.huge_pages.is_some() { &facts::FILES } else { &[] }
    }

    fn check(&self, host: &HostFacts) -> Result<(), String> {
        if let Some(cpu) = self.pin.iter().find(|&&cpu| !may_run_on(cpu)) {
            return Err(format!(
                "cannot pin to CPU {cpu}: it is offline, or outside this process's cpuset"
            ));
        }
        if let Some(time) = self.host_halt_poll.filter(|&time| time > LONGEST_HALT_POLL) {
            return Err(format!("the host polls for at most {LONGEST_HALT_POLL:?}, not {time:?}"));
        }
        let lacking = if self.host_halt_poll.is_some() && !host.can_set_halt_poll {
            "a halt-polling time for each VM"
        } else if self.idle_exits == Some(false) && !host.can_disable_idle_exits {
            "a way to turn HLT exits off"
        } else if self.huge_pages == Some(true) && !host.has_huge_pages() {
            "transparent huge pages"
        } else if self.async_pf == Some(true) && !host.has_async_pf {
            "asynchronous page faults"
        } else {
            return Ok(());
        };
        Err(format!("this host lacks {lacking}; leave that option out"))
    }

    /// A guest that polls by itself gives its CPU to nobody, so that takes the user's word and an idle host.
    fn why_not_dedicated(&self, needs: Needs, host: &HostFacts) -> Option<&'static str> {
        let is_repeated = |(at, cpu): (usize, &usize)| self.pin[..at].contains(cpu);
        if !host.is_hardware {
            Some("that pays only on hardware KVM")
        } else if self.pin.len() < needs.cpus + usize::from(needs.has_busy_event_loop)
            || self.pin.iter().enumerate().any(is_repeated)
        {
            Some(
                "each vCPU, and in mode simple the event loop, needs to be pinned to a CPU of its own",
            )
        } else if host.spare_cpus() < self.pin.len() {
            Some("the host has no CPU to spare")
        } else {
            None
        }
    }
}

/// Only the kernel knows: an isolated CPU is in no thread's mask, and may still be taken.
fn may_run_on(cpu: usize) -> bool {
    let attempt = std::thread::Builder::new().spawn(move || pin_this_thread(&[cpu]).is_ok());
    attempt.is_ok_and(|thread| thread.join().unwrap_or(false))
}

/// An empty list changes nothing.
pub(crate) fn pin_this_thread(cpus: &[usize]) -> host::Result {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    let filled = cpus.iter().try_for_each(|&cpu| set.set(cpu));
    filled.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)).context("pin a thread")
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |cpus: &[usize]| Vec::from_iter(cpus.iter().map(usize::to_string)).join(",");
        let mut parts = Vec::new();
        if !self.vcpu_cpus.is_empty() {
            let (vcpus, event_loop) = (list(&self.vcpu_cpus), list(&self.event_loop_cpus));
            parts.push(format!("vCPUs on {vcpus}, event loop on {event_loop}"));
        }
        let poll = self.host_halt_poll_ns.map(|ns| Duration::from_nanos(ns.into()));
        parts.extend(poll.map(|time| format!("host halt polling {time:?}")));
        let switches = [
            (self.guest_halt_poll, "guest halt polling"),
            (!self.idle_exits, "no HLT or PAUSE exits"),
            (self.poll_events, "polling event loop"),
            (self.prefault, "prefaulted memory"),
            (self.huge_pages == Some(true), "huge pages"),
            (self.huge_pages == Some(false), "no huge pages"),
            (self.lock_shm, "locked shared memory"),
            (!self.async_pf, "no asynchronous page faults"),
            (!self.balloon, "no balloon"),
        ];
        parts.extend(switches.into_iter().filter(|it| it.0).map(|it| it.1.into()));
        f.write_str(&if parts.is_empty() { "the defaults".into() } else { parts.join(", ") })?;
        let why = self.not_dedicated.filter(|_| !self.guest_halt_poll);
        why.map_or(Ok(()), |why| write!(f, "; the guest does not poll, since {why}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const NEEDS: Needs = Needs { cpus: 1, memory: GIB, has_busy_event_loop: false };

    fn low_latency(pin: &[usize], host: &HostFacts) -> Tuning {
        Wishes { low_latency: true, pin: pin.into(), ..Wishes::default() }
            .decide(NEEDS, host)
            .unwrap()
    }

    fn this_cpu() -> usize {
        nix::sched::sched_getcpu().unwrap()
    }

    #[test]
    fn a_guest_polls_only_on_hardware_with_a_pin_and_a_cpu_to_spare() {
        let (idle, cpu) = (HostFacts::made_up(8, 4 * GIB), this_cpu());
        let chosen = low_latency(&[cpu], &idle);
        assert!(chosen.guest_halt_poll && !chosen.idle_exits && !chosen.poll_events);
        for (pin, host, why) in [
            (&[][..], &idle, "pinned"),
            (&[cpu, cpu], &idle, "pinned"),
            (&[cpu], &HostFacts::made_up(0, 4 * GIB), "no CPU to spare"),
            (&[cpu], &HostFacts { is_hardware: false, ..HostFacts::made_up(8, GIB) }, "hardware"),
        ] {
            let chosen = low_latency(pin, host);
            assert!(!chosen.guest_halt_poll && chosen.idle_exits && !chosen.poll_events);
            assert!(chosen.to_string().contains(why), "{chosen}");
        }
    }

    #[test]
    fn a_busy_event_loop_polls_with_a_cpu_to_spare_and_shares_none_with_a_polling_guest() {
        let wishes = Wishes { low_latency: true, pin: vec![this_cpu()], ..Wishes::default() };
        for (spare_cpus, polls) in [(1, false), (2, true)] {
            let needs = Needs { has_busy_event_loop: true, ..NEEDS };
            let chosen = wishes.decide(needs, &HostFacts::made_up(spare_cpus, GIB)).unwrap();
            assert_eq!((chosen.poll_events, chosen.guest_halt_poll), (polls, false));
        }
    }

    #[test]
    fn memory_is_taken_up_front_only_where_there_is_plenty() {
        let plenty = low_latency(&[], &HostFacts::made_up(8, 4 * GIB));
        assert!(plenty.prefault && plenty.huge_pages == Some(true) && !plenty.balloon);
        let scarce = low_latency(&[], &HostFacts::made_up(8, 3 * GIB));
        assert!(!scarce.prefault && scarce.huge_pages.is_none() && !scarce.balloon);
    }

    #[test]
    fn a_wish_wins_over_low_latency_and_fails_where_the_host_cannot_grant_it() {
        let host = HostFacts { has_async_pf: false, ..HostFacts::made_up(8, 64 * GIB) };
        let mut wishes = Wishes { low_latency: true, ..Wishes::default() };
        (wishes.prefault, wishes.balloon) = (Some(false), Some(true));
        let chosen = wishes.decide(NEEDS, &host).unwrap();
        assert!(!chosen.prefault && chosen.balloon && !chosen.async_pf);
        wishes.async_pf = Some(true);
        let refusal = wishes.decide(NEEDS, &host).unwrap_err().to_string();
        assert!(refusal.contains("lacks asynchronous page faults"), "{refusal}");
    }
}

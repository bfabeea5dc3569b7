//! What a guest trades for latency or for memory: what the user asks for, and what is in force.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[cfg(feature = "clap")]
use crate::values;
use crate::values::{CpuList, de};

// `None` leaves the choice to Tandem.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(next_help_heading = "Tuning"))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct TuningRequest {
    /// Choose the quickest settings that this host can afford, and say which
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub low_latency: bool,
    /// Host CPUs such as 2,4-5: one for each vCPU, the rest for the event loop. Two guests take half each
    #[cfg_attr(feature = "clap", arg(long, value_name = "CPUS"))]
    #[serde(deserialize_with = "de::cpu_list")]
    pub pin: Option<CpuList>,
    /// How long KVM polls before a halted vCPU sleeps; 0 for not at all [default: the host's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = values::duration_or_zero))]
    #[serde(deserialize_with = "de::duration_or_zero")]
    pub host_halt_poll: Option<Duration>,
    /// Tell the guest that its CPUs are its own, so that it polls before it halts [default: off]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub guest_halt_poll: Option<bool>,
    /// With off, HLT and PAUSE keep the host's CPU [default: on]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub idle_exits: Option<bool>,
    /// Let the event loop poll under load, for mode simple [default: off]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub poll_events: Option<bool>,
    /// Allocate all of the guest's RAM at the start [default: off]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub prefault: Option<bool>,
    /// Put the guest's RAM on transparent huge pages [default: the host's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub huge_pages: Option<bool>,
    /// Keep the links' shared memory out of swap
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub lock_shm: bool,
    /// Let the guest run other threads while a page comes back from swap [default: on, where KVM can]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub async_pf: Option<bool>,
    /// Give the memory that a Linux guest frees back to the host [default: on]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off", value_parser = values::switch))]
    #[serde(deserialize_with = "de::switch")]
    pub balloon: Option<bool>,
}

impl TuningRequest {
    /// The host CPUs to pin to; empty if the threads may move.
    pub fn pinned_cpus(&self) -> &[usize] {
        self.pin.as_ref().map_or(&[], |list| &list.0)
    }

    /// The request for guest 0 or 1 of two, which take half of the CPUs each. A single CPU is shared.
    pub fn half(&self, guest: usize) -> Self {
        let half = |CpuList(cpus): &CpuList| {
            let (first, second) = cpus.split_at(cpus.len().div_ceil(2));
            CpuList(if guest == 0 || second.is_empty() { first } else { second }.into())
        };
        Self { pin: self.pin.as_ref().map(half), ..self.clone() }
    }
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

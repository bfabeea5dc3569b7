//! The options that trade CPU time and memory for latency.

use std::time::Duration;

use clap::Args;
use clap::builder::{BoolishValueParser, TypedValueParser};
use tandem::{Builder, Vm};

use crate::{stdio, values};

/// What that line begins with, in which `--low-latency` tells its choice.
pub const CHOICE: &str = "low latency: ";

#[derive(Args, Clone)]
#[command(next_help_heading = "Tuning")]
pub struct TuningOptions {
    /// Choose the quickest settings that this host can afford, and say which
    #[arg(long)]
    low_latency: bool,
    /// Host CPUs such as 2,4-5: one for each vCPU, the rest for the event loop. Two guests take half each
    #[arg(long, value_name = "CPUS", value_parser = values::cpus)]
    pin: Option<values::Cpus>,
    /// How long KVM polls before a halted vCPU sleeps; 0 for not at all [default: the host's]
    #[arg(long, value_name = "TIME", value_parser = values::duration_or_zero)]
    host_halt_poll: Option<Duration>,
    /// Tell the guest that its CPUs are its own, so that it polls before it halts [default: off]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    guest_halt_poll: Option<bool>,
    /// With off, HLT and PAUSE keep the host's CPU [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    idle_exits: Option<bool>,
    /// Let the event loop poll under load, for mode simple [default: off]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    poll_events: Option<bool>,
    /// Allocate all of the guest's RAM at the start [default: off]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    prefault: Option<bool>,
    /// Put the guest's RAM on transparent huge pages [default: the host's]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    huge_pages: Option<bool>,
    /// Keep the links' shared memory out of swap
    #[arg(long)]
    lock_shm: bool,
    /// Let the guest run other threads while a page comes back from swap [default: on, where KVM can]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    async_pf: Option<bool>,
    /// Give the memory that a Linux guest frees back to the host [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch(), hide_possible_values = true)]
    balloon: Option<bool>,
}

fn switch() -> impl TypedValueParser<Value = bool> {
    let boolish = BoolishValueParser::new();
    clap::builder::StringValueParser::new().try_map(move |text| {
        let parsed = boolish.parse_ref(&clap::Command::default(), None, text.as_ref());
        parsed.map_err(|_| "say on or off")
    })
}

type Switch = (&'static str, Option<bool>, fn(Builder, bool) -> Builder);

impl TuningOptions {
    fn switches(&self) -> [Switch; 7] {
        [
            ("--guest-halt-poll", self.guest_halt_poll, Builder::guest_halt_poll),
            ("--idle-exits", self.idle_exits, Builder::idle_exits),
            ("--poll-events", self.poll_events, Builder::poll_events),
            ("--prefault", self.prefault, Builder::prefault),
            ("--huge-pages", self.huge_pages, Builder::huge_pages),
            ("--async-pf", self.async_pf, Builder::async_pf),
            ("--balloon", self.balloon, Builder::balloon),
        ]
    }

    /// For guest 0 or 1 of two. A single CPU is shared.
    pub fn half(&self, guest: usize) -> Self {
        let half = |values::Cpus(cpus): &values::Cpus| {
            let (first, second) = cpus.split_at(cpus.len().div_ceil(2));
            values::Cpus(if guest == 0 || second.is_empty() { first } else { second }.into())
        };
        Self { pin: self.pin.as_ref().map(half), ..self.clone() }
    }

    pub fn apply(&self, builder: Builder) -> Builder {
        let builder = builder.low_latency(self.low_latency).lock_shm(self.lock_shm);
        let builder = builder.pin(self.pin.iter().flat_map(|cpus| cpus.0.clone()));
        let builder = self.host_halt_poll.into_iter().fold(builder, Builder::host_halt_poll);
        let set = |builder, (_, value, set): Switch| value.into_iter().fold(builder, set);
        self.switches().into_iter().fold(builder, set)
    }

    /// The same options, for another `tandem` process.
    pub fn arguments(&self) -> Vec<String> {
        let flags = [(self.low_latency, "--low-latency"), (self.lock_shm, "--lock-shm")];
        let flags = flags.into_iter().filter(|it| it.0).map(|it| it.1.into());
        let list =
            |cpus: &values::Cpus| Vec::from_iter(cpus.0.iter().map(usize::to_string)).join(",");
        let switch = |(name, value, _): Switch| value.map(|value| format!("{name}={value}"));
        flags
            .chain(self.pin.iter().map(|cpus| format!("--pin={}", list(cpus))))
            .chain(
                self.host_halt_poll.map(|time| format!("--host-halt-poll={}ns", time.as_nanos())),
            )
            .chain(self.switches().into_iter().filter_map(switch))
            .collect()
    }

    /// Says what `--low-latency` chose, if it was given.
    pub fn announce(&self, vm: &Vm, prefix: &str) {
        if self.low_latency {
            stdio::say(&format!("{prefix}{CHOICE}{}", vm.tuning()));
        }
    }
}

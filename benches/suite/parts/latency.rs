//! Round trips by interrupt, and the doorbell alone.

use tandem::Mode;

use crate::context::Context;
use crate::error::Result;
use crate::guest::busy_loops;
use crate::programs::{QEMU, WORKLOADS, is_installed};
use crate::results::Better::{Higher, Lower};
use crate::results::Section;
use crate::vmm::{MODES, Vmm};

/// Lets the rivals take turns at the probe's round trips, and records each under its name.
pub fn time_round_trips(
    context: &Context,
    section: &mut Section,
    rounds: [u16; 2],
    iterations: u32,
    rivals: &[(String, Vmm)],
) -> Result {
    context.in_turn(rounds, rivals, |(name, vmm)| {
        vmm.round_trips(iterations, "").map(|times| section.record_times(name, times))
    })
}

/// It has many short turns, since the host's speed changes from one second to the next.
pub fn floor(context: &Context, section: &mut Section) -> Result {
    let mut rivals = Vec::new();
    for mode in MODES {
        // The floor stands between the two binaries, so that each follows it equally often.
        if let Some(other) = &context.other_tandem {
            rivals
                .push((format!("{mode} other"), Vmm::tandem_at(other, &format!("--mode {mode}"))));
        }
        rivals.push((format!("{mode} floor"), Vmm::Floor(mode)));
        rivals.push((mode.to_string(), Vmm::tandem(&format!("--mode {mode}"))));
    }
    if is_installed(section, "QEMU", QEMU) {
        rivals.push(("QEMU".into(), Vmm::Qemu));
    }
    time_round_trips(context, section, [25, 100], context.pick([10, 1000, 1000]), &rivals)?;
    for mode in MODES {
        section.ratio(&format!("{mode} p50"), &format!("{mode} floor p50"), Lower, Some(1.05));
    }
    section.ratio("both p50", "QEMU p50", Lower, Some(1.0));
    section.ratio("both p99", "QEMU p99", Lower, Some(1.0));
    for mode in MODES {
        section.ratio(&format!("{mode} p50"), &format!("{mode} other p50"), Lower, Some(1.05));
        section.ratio(&format!("{mode} p99"), &format!("{mode} other p99"), Lower, None);
    }
    Ok(())
}

pub fn sandbox(context: &Context, section: &mut Section) -> Result {
    let ways = [("confined", ""), ("free", "--no-sandbox")];
    let rival = |mode, (name, option)| {
        (format!("{mode}, {name}"), Vmm::tandem(&format!("--mode {mode} {option}")))
    };
    let rivals =
        Vec::from_iter(MODES.into_iter().flat_map(|mode| ways.map(|way| rival(mode, way))));
    time_round_trips(context, section, [15, 60], context.pick([10, 500, 1000]), &rivals)?;
    for [confined, free] in rivals.as_chunks().0 {
        section.ratio(
            &format!("{} p50", confined.0),
            &format!("{} p50", free.0),
            Lower,
            Some(1.05),
        );
    }
    Ok(())
}

/// Each mode, and whether the host and the guest poll. The smoke test takes each value once.
pub fn polling_settings(context: &Context) -> Vec<(String, Mode, bool, bool)> {
    let switches = [(false, false), (true, false), (false, true), (true, true)];
    let all = MODES.into_iter().flat_map(|mode| switches.map(|(host, guest)| (mode, host, guest)));
    let named = all.map(|(mode, host, guest)| {
        let pollers =
            [["nobody", "guest"], ["host", "each"]][usize::from(host)][usize::from(guest)];
        (format!("{mode}, {pollers} polls"), mode, host, guest)
    });
    named.step_by(context.pick([11, 1, 1])).collect()
}

pub const HOST_HALT_POLL_US: u64 = 200;

pub fn table(context: &Context, section: &mut Section) -> Result {
    let rival = |(name, mode, host, guest)| {
        let time = HOST_HALT_POLL_US * u64::from(host);
        (
            name,
            Vmm::tandem(&format!(
                "--mode {mode} --host-halt-poll {time}us --guest-halt-poll {guest}"
            )),
        )
    };
    let mut settings = polling_settings(context);
    if context.cpus.len() < 2 {
        settings.retain(|&(.., guest)| !guest);
        section.not_run("guest halt polling", "the probe then spins, which needs two CPUs");
    }
    let rivals = Vec::from_iter(settings.into_iter().map(rival));
    time_round_trips(context, section, [5, 10], context.pick([10, 1000, 5000]), &rivals)
}

pub fn low_latency(context: &Context, section: &mut Section) -> Result {
    for (host, busy_count) in [("idle", 0), ("crowded", context.cpus.len())] {
        let _load = busy_loops(busy_count)?;
        let names = |mode| ["defaults", "low latency"].map(|it| format!("{host}, {mode}, {it}"));
        let options =
            |mode| ["", "--low-latency"].map(|it| Vmm::tandem(&format!("--mode {mode} {it}")));
        let rivals =
            Vec::from_iter(MODES.into_iter().flat_map(|it| names(it).into_iter().zip(options(it))));
        time_round_trips(context, section, [9, 40], context.pick([10, 500, 1000]), &rivals)?;
        for [defaults, tuned] in MODES.map(names) {
            section.ratio(&format!("{tuned} p50"), &format!("{defaults} p50"), Lower, Some(1.0));
        }
    }
    Ok(())
}

pub fn doorbell(context: &Context, section: &mut Section) -> Result {
    let count = context.pick([10, 5000, 50_000]);
    let ways: [(_, &[_]); 2] = [
        (Mode::Receive, &[("mmio", "MMIO to userspace"), ("port", "port to userspace")]),
        (
            Mode::Both,
            &[
                ("mmio", "MMIO ioeventfd"),
                ("any-length", "any-length ioeventfd"),
                ("port", "port ioeventfd"),
            ],
        ),
    ];
    context.in_turn([15, 30], &ways, |(mode, kinds)| {
        let launcher = Vmm::tandem(&format!("--mode {mode}")).launcher(WORKLOADS)?;
        let mut guest = launcher.start(0, &format!("workload=ring count={count}"))?;
        guest.until("pingpong: done")?;
        for (kind, name) in *kinds {
            let each = guest.number(kind)? / f64::from(count);
            section.record(name, "µs", Lower, each / 1000.0);
            section.record(&format!("{name}, rate"), "/s", Higher, 1e9 / each);
        }
        Ok(())
    })?;
    section.ratio("MMIO ioeventfd", "MMIO to userspace", Lower, None);
    section.ratio("port to userspace", "MMIO to userspace", Lower, None);
    section.ratio("port ioeventfd", "any-length ioeventfd", Lower, None);
    Ok(())
}

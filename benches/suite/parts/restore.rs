//! A restore beside a cold start, and beside a restore of ten times the RAM.

use std::time::{Duration, Instant};

use tandem::{Guest, Mode, System, SystemBuilder};

use crate::context::{Context, Size};
use crate::error::Result;
use crate::guest::TIMEOUT;
use crate::programs::linux_files;
use crate::relay::{linked, relay};
use crate::results::Better::Lower;
use crate::results::Section;

const RAM: u64 = 256 << 20;
/// The round trips that a pair makes between two restores.
const ROUND_TRIPS: u32 = 20;

fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let started = Instant::now();
    work().map(|result| (started.elapsed().as_secs_f64() * 1000.0, result))
}

/// The median time of `count` restores, each after `work`.
fn time_restores(system: &System, count: usize, work: impl Fn(&System) -> Result) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..count {
        work(system)?;
        times.push(milliseconds(|| Ok(system.restore()?))?.0);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[count / 2])
}

fn first_guest(system: &System) -> Result<&Guest> {
    Ok(system.guest("a").ok_or("the guest is missing")?)
}

fn await_round_trips(system: &System, more: u32) -> Result {
    let (guest, deadline) = (first_guest(system)?, Instant::now() + TIMEOUT);
    let taken = || {
        let mut bytes = [0; 4];
        guest.read_memory(0, 0, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    };
    let wanted = taken()? + more;
    while taken()? < wanted {
        if Instant::now() > deadline {
            return Err("the relays stand still".into());
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

pub fn relays(context: &Context, section: &mut Section) -> Result {
    context.in_turn(
        [15, 45],
        &[("", RAM), (" with ten times the RAM", 10 * RAM)],
        |&(with, ram)| {
            let guest = || relay("relay").memory_bytes(ram);
            let (start, system) = milliseconds(|| {
                let system = linked(guest(), guest(), Mode::Both).start()?;
                await_round_trips(&system, 1).map(|()| system)
            })?;
            section.record(&format!("start{with}"), "ms", Lower, start);
            let (checkpoint, ()) = milliseconds(|| Ok(system.checkpoint()?))?;
            section.record(&format!("checkpoint{with}"), "ms", Lower, checkpoint);
            let restores = context.pick([1, 51, 201]);
            let restore =
                time_restores(&system, restores, |it| await_round_trips(it, ROUND_TRIPS))?;
            section.record(&format!("restore{with}"), "ms", Lower, restore).target = Some(1.0);
            Ok(())
        },
    )?;
    section.ratio("restore", "start", Lower, None);
    section.ratio("restore with ten times the RAM", "restore", Lower, Some(1.5));
    Ok(())
}

pub fn linux(context: &Context, section: &mut Section) -> Result {
    // A copy in the temporary folder keeps 9p out of the times.
    let (folder, [bzimage, _]) = (tempfile::tempdir()?, linux_files()?);
    let (kernel, cache) = (folder.path().join("bzImage"), folder.path().join("cache"));
    std::fs::copy(bzimage, &kernel)?;
    let pair = |ram| {
        let cmdline = format!("quiet mbox_pp.iterations={ROUND_TRIPS} mbox_pp.timeout_ms=100000");
        let guest = Guest::builder(&kernel).memory_bytes(ram).cmdline(cmdline);
        linked(guest.clone(), guest, Mode::Both)
    };
    let boot = |builder: SystemBuilder| {
        milliseconds(|| {
            let system = builder.start()?;
            system.guests().try_for_each(|(_, guest)| guest.wait_ready(TIMEOUT))?;
            Ok(system)
        })
    };
    let exchange = |system: &System| {
        let output = first_guest(system)?.run("echo run >/proc/mbox_pp/control", TIMEOUT)?;
        if output.status.success() { Ok(()) } else { Err("the exchange has failed".into()) }
    };
    let mut rivals = vec![Some(("", RAM)), None];
    rivals.extend(
        (context.size != Size::Smoke).then_some(Some((" with ten times the RAM", 10 * RAM))),
    );
    boot(pair(RAM).boot_cache(&cache))?;
    context.in_turn([5, 9], &rivals, |rival| {
        let Some((with, ram)) = *rival else {
            let (time, system) = boot(pair(RAM).boot_cache(&cache))?;
            section.record("start from the boot cache", "ms", Lower, time);
            return exchange(&system);
        };
        let (time, system) = boot(pair(ram))?;
        section.record(&format!("boot{with}"), "ms", Lower, time);
        let (checkpoint, ()) = milliseconds(|| Ok(system.checkpoint()?))?;
        section.record(&format!("checkpoint{with}"), "ms", Lower, checkpoint);
        let restore = time_restores(&system, context.pick([1, 11, 21]), exchange)?;
        section.record(&format!("restore{with}"), "ms", Lower, restore);
        Ok(())
    })?;
    section.ratio("restore", "boot", Lower, Some(0.01));
    section.ratio("start from the boot cache", "boot", Lower, Some(0.2));
    section.ratio("restore with ten times the RAM", "restore", Lower, Some(1.5));
    Ok(())
}

//! The message queue, between the user modes of two freestanding guests.

use std::time::{Duration, Instant};

use crate::context::Context;
use crate::error::Result;
use crate::guest::Guest;
use crate::programs::{TANDEM, WORKLOADS};
use crate::results::Better::{Higher, Lower};
use crate::results::Section;
use crate::vmm::Vmm;

/// What a channel has of the default shared memory.
const SMALL_MEMORY: &str = "--shm 256K";
/// Its rings hold 63 messages of 64 KiB.
const LARGE_MEMORY: &str = "--shm 8M";

fn has_two_cpus(context: &Context, section: &mut Section) -> bool {
    if context.cpus.len() < 2 {
        section.not_run("all", "two ends that poll need two CPUs");
    }
    context.cpus.len() >= 2
}

pub fn latency(context: &Context, section: &mut Section) -> Result {
    if !has_two_cpus(context, section) {
        return Ok(());
    }
    let queue = "pingpong_path=queue";
    let mut paths = vec![
        ("both", TANDEM, ""),
        ("queue", TANDEM, queue),
        ("poll", TANDEM, "pingpong_path=poll"),
    ];
    paths.extend(context.other_tandem.as_deref().map(|other| ("queue other", other, queue)));
    context.in_turn([15, 60], &paths, |(name, binary, path)| {
        let times = Vmm::tandem_at(binary, "").round_trips(context.pick([10, 2000, 5000]), path);
        times.map(|times| section.record_times(name, times))
    })?;
    section.ratio("queue p50", "poll p50", Lower, Some(2.0));
    section.ratio("both p50", "queue p50", Higher, Some(200.0));
    section.ratio("queue p50", "queue other p50", Lower, Some(1.05));
    Ok(())
}

/// Returns the seconds, and the doorbells of both ends.
fn run_stream(vmm: &Vmm, options: &str) -> Result<(f64, f64)> {
    let [source, sink] = ["source", "sink"].map(|role| format!("workload={role} {options}"));
    let (mut source, mut sink, _launcher) = vmm.pair(WORKLOADS, &source, &sink)?;
    source.until("pingpong: done")?;
    sink.until("pingpong: done")?;
    Ok((
        source.number("nanoseconds")? / 1e9,
        source.number("doorbells")? + sink.number("doorbells")?,
    ))
}

pub fn stream(context: &Context, section: &mut Section) -> Result {
    if !has_two_cpus(context, section) {
        return Ok(());
    }
    let count = context.pick([1000, 2_000_000, 5_000_000]);
    let mut ways = vec![
        ("interrupts", TANDEM, count, "policy=interrupts"),
        ("adaptive", TANDEM, count, ""),
        ("polling", TANDEM, count, "policy=polling"),
        ("interrupts in batches", TANDEM, count, "policy=interrupts batch=16"),
        ("adaptive in batches", TANDEM, count, "batch=16"),
        ("a ring for each message", TANDEM, count / 100, "policy=interrupts ring_always"),
    ];
    if let Some(other) = &context.other_tandem {
        ways.push(("interrupts other", other, count, "policy=interrupts"));
        ways.push(("adaptive other", other, count, ""));
    }
    context.in_turn([15, 60], &ways, |&(name, binary, count, way)| {
        let vmm = Vmm::tandem_at(binary, SMALL_MEMORY);
        let (seconds, doorbells) = run_stream(&vmm, &format!("count={count} {way}"))?;
        section.record(name, "M/s", Higher, f64::from(count) / seconds / 1e6);
        section.record(
            &format!("{name} doorbells"),
            "/M",
            Lower,
            doorbells * 1e6 / f64::from(count),
        );
        Ok(())
    })?;
    section.ratio("adaptive", "interrupts", Higher, Some(1.33));
    section.ratio("adaptive in batches", "interrupts in batches", Higher, None);
    section.ratio("adaptive", "a ring for each message", Higher, None);
    section.ratio("adaptive doorbells", "interrupts doorbells", Lower, Some(1.0 / 6.0));
    for policy in ["interrupts", "adaptive"] {
        section.ratio(policy, &format!("{policy} other"), Higher, Some(0.95));
    }

    let sizes =
        context.pick([&[65536][..], &[64, 1024, 65536], &[8, 64, 256, 1024, 4096, 16384, 65536]]);
    context.in_turn([15, 30], sizes, |&size: &u32| {
        let count =
            context.pick([10, (600_000_000 / size).min(count), (2_000_000_000 / size).min(count)]);
        let (options, gigabytes) =
            (format!("count={count} size={size}"), f64::from(count) * f64::from(size) / 1e9);
        section.record(
            &format!("{size} B"),
            "GB/s",
            Higher,
            gigabytes / run_stream(&Vmm::tandem(LARGE_MEMORY), &options)?.0,
        );
        let launcher = Vmm::tandem(LARGE_MEMORY).launcher(WORKLOADS)?;
        let mut alone = launcher.start(0, &format!("workload=copy {options}"))?;
        alone.until("pingpong: done")?;
        section.record(
            &format!("{size} B memcpy"),
            "GB/s",
            Higher,
            gigabytes * 1e9 / alone.number("nanoseconds")?,
        );
        Ok(())
    })?;
    section.ratio("65536 B", "65536 B memcpy", Higher, Some(0.5));
    Ok(())
}

/// The percent of one CPU that `guests` use during `work`.
fn cpu_percent(guests: &[&Guest], work: impl FnOnce() -> Result) -> Result<f64> {
    let used = || guests.iter().map(|guest| guest.cpu_time()).sum::<Result<Duration>>();
    let (started, before) = (Instant::now(), used()?);
    work()?;
    Ok(100.0 * (used()? - before).div_duration_f64(started.elapsed()))
}

pub fn load(context: &Context, section: &mut Section) -> Result {
    if !has_two_cpus(context, section) {
        return Ok(());
    }
    let full = [100, 1000, 2000, 4000, 6000, 10_000, 100_000, 1_000_000];
    let rates = context.pick([&[1000][..], &[1000, 4000, 6000, 100_000], &full]);
    let policies = ["interrupts", "adaptive", "polling"];
    let rivals =
        Vec::from_iter(rates.iter().flat_map(|rate| policies.map(|policy| (rate, policy))));
    context.in_turn([3, 7], &rivals, |(rate, policy)| {
        let offer =
            format!("workload=offer rate={rate} count={}", *rate / context.pick([100, 4, 1]));
        let mirror = format!("workload=mirror policy={policy}");
        let (mut offer, mirror, _launcher) =
            Vmm::tandem(SMALL_MEMORY).pair(WORKLOADS, &offer, &mirror)?;
        offer.until("pingpong: begin")?;
        let percent = cpu_percent(&[&mirror], || offer.until("pingpong: end").map(drop))?;
        section.record_times(&format!("{rate}/s, {policy}"), offer.samples()?);
        section.record(&format!("{rate}/s, {policy} CPU"), "%", Lower, percent);
        Ok(())
    })
}

pub fn idle(context: &Context, section: &mut Section) -> Result {
    let count = context.pick([1000, 5_000_000, 20_000_000]);
    let idles =
        context.pick([&[500][..], &[20, 100, 500, 2000], &[5, 20, 100, 500, 2000, 3_000_000]]);
    context.in_turn([3, 9], idles, |idle: &u64| {
        let options = format!("count={count} poll_stop_idle={}", idle * 1000);
        let (seconds, doorbells) = run_stream(&Vmm::tandem(SMALL_MEMORY), &options)?;
        section.record(
            &format!("doorbells at full load, {idle} µs"),
            "/s",
            Lower,
            doorbells / seconds,
        );
        Ok(())
    })?;
    context.in_turn([3, 5], &[()], |()| {
        let [source, sink] =
            ["source", "sink"].map(|it| format!("workload={it} count=100000 linger"));
        let (mut source, sink, _launcher) =
            Vmm::tandem(SMALL_MEMORY).pair(WORKLOADS, &source, &sink)?;
        source.until("pingpong: done")?;
        let rest = || {
            std::thread::sleep(Duration::from_millis(context.pick([20, 1000, 3000])));
            Ok(())
        };
        let percent = cpu_percent(&[&source, &sink], rest)?;
        section.record("CPU of both VMMs after a stream", "%", Lower, percent).target = Some(1.0);
        Ok(())
    })
}

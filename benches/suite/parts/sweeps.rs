//! One thing varied at a time.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use tandem::Mode;

use super::latency::time_round_trips;
use crate::context::Context;
use crate::error::Result;
use crate::guest::{Guest, busy_loops};
use crate::programs::{TANDEM, WORKLOADS};
use crate::results::Better::{Higher, Lower};
use crate::results::Section;
use crate::vmm::{MODES, Vmm};

fn modes(context: &Context) -> &'static [Mode] {
    context.pick([&[Mode::Both], &[Mode::Simple, Mode::Both], &MODES])
}

/// Gives both guests each of `options`, and relates each to the first.
fn sweep(context: &Context, section: &mut Section, options: &[(String, String)]) -> Result {
    let count = context.pick([10, 300, 2000]);
    let rivals = Vec::from_iter(
        modes(context).iter().flat_map(|mode| options.iter().map(move |it| (mode, it))),
    );
    context.in_turn([7, 15], &rivals, |(mode, (name, option))| {
        let [ask, answer] =
            ["ask", "answer"].map(|it| format!("workload={it} count={count} {option}"));
        let times =
            Vmm::tandem(&format!("--mode {mode}")).pair(WORKLOADS, &ask, &answer)?.0.samples();
        times.map(|times| section.record_times(&format!("{mode}, {name}"), times))
    })?;
    for (mode, (name, _)) in rivals.into_iter().filter(|it| *it.1 != options[0]) {
        section.ratio(
            &format!("{mode}, {name} p50"),
            &format!("{mode}, {} p50", options[0].0),
            Lower,
            None,
        );
    }
    Ok(())
}

pub fn channels(context: &Context, section: &mut Section) -> Result {
    let counts = context.pick([&[1, 8][..], &[1, 8], &[1, 2, 4, 8]]).iter();
    sweep(
        context,
        section,
        &Vec::from_iter(counts.map(|it| (format!("{it} in use"), format!("channels={it}")))),
    )
}

pub fn gap(context: &Context, section: &mut Section) -> Result {
    let gaps = context.pick([&[0, 10][..], &[0, 100, 1000], &[0, 10, 100, 300, 1000, 3000]]).iter();
    sweep(
        context,
        section,
        &Vec::from_iter(gaps.map(|us| (format!("{us} µs"), format!("gap={}", us * 1000)))),
    )
}

pub fn placement(context: &Context, section: &mut Section) -> Result {
    // The last CPUs, which have the least of the host's own work; with four, the event loops get two.
    let cpus = Vec::from_iter(context.cpus.iter().rev().take(4).map(usize::to_string));
    let pins = [0, 1].map(|side| {
        let own = cpus.iter().skip(side % cpus.len()).step_by(2).take((cpus.len() / 2).max(1));
        Vec::from_iter(own.cloned()).join(",")
    });
    for (host, busy_count) in [("idle", 0), ("loaded", context.cpus.len())] {
        let (_load, mut rivals) = (busy_loops(busy_count)?, Vec::new());
        for mode in modes(context) {
            let pinned = pins.each_ref().map(|cpus| format!("--mode {mode} --pin {cpus}"));
            rivals.push((format!("{mode}, {host}, free"), Vmm::tandem(&format!("--mode {mode}"))));
            rivals.push((
                format!("{mode}, {host}, pinned"),
                Vmm::Tandem { binary: TANDEM.into(), options: pinned },
            ));
        }
        time_round_trips(context, section, [5, 15], context.pick([10, 500, 2000]), &rivals)?;
        for [free, pinned] in rivals.as_chunks().0 {
            section.ratio(&format!("{} p50", pinned.0), &format!("{} p50", free.0), Lower, None);
        }
    }
    Ok(())
}

/// The guest counts in the first word of its shared memory.
fn round_trips_so_far(guest: &Guest) -> Result<u64> {
    let mut fds = std::fs::read_dir(guest.proc("fd"))?.flatten().map(|entry| entry.path());
    let memory =
        fds.find(|fd| fd.read_link().is_ok_and(|it| it.to_string_lossy().contains("tandem-shm")));
    let mut word = [0; 8];
    std::fs::File::open(memory.ok_or("a VMM has no shared memory")?)?
        .read_exact_at(&mut word, 0)?;
    Ok(u64::from_le_bytes(word))
}

pub fn pairs(context: &Context, section: &mut Section) -> Result {
    let counts = context.pick([&[1, 2][..], &[1, 2, 4, 8, 16], &[1, 2, 4, 8, 16]]);
    let (name, time) = (|count| format!("pairs: {count}"), context.pick([50, 500, 2000]));
    context.in_turn([3, 10], counts, |&count| {
        let vmm = Vmm::tandem("");
        let start = |_| vmm.pair(WORKLOADS, "workload=rally", "workload=answer");
        let mut pairs = (0..count).map(start).collect::<Result<Vec<_>>>()?;
        pairs.iter_mut().try_for_each(|pair| pair.0.until("pingpong: begin").map(drop))?;
        let total = || pairs.iter().map(|pair| round_trips_so_far(&pair.0)).sum::<Result<u64>>();
        let (started, before) = (Instant::now(), total()?);
        std::thread::sleep(Duration::from_millis(time));
        let rate = (total()? - before) as f64 / started.elapsed().as_secs_f64();
        section.record(&name(count), "/s", Higher, rate);
        Ok(())
    })?;
    let (&most, fewer) = counts.split_last().ok_or("no counts")?;
    let rate = |count| section.row(&name(count)).map_or(0.0, |row| row.estimate.median);
    let best =
        fewer.iter().copied().max_by(|&a, &b| rate(a).total_cmp(&rate(b))).ok_or("no counts")?;
    let rounds = section.row(&name(best)).map(|row| row.rounds.clone()).unwrap_or_default();
    rounds.into_iter().for_each(|rate| _ = section.record("the best of fewer", "/s", Higher, rate));
    section.ratio(&name(most), "the best of fewer", Higher, Some(0.8));
    Ok(())
}

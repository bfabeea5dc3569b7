//! Asynchronous page faults, on and off in turn. The swap and the cgroups are an emulated host's.

use super::linux::{EXCHANGE, intervals};
use crate::cgroup::Cgroup;
use crate::context::{Context, Job};
use crate::emulated;
use crate::error::Result;
use crate::guest::Guest;
use crate::programs::{RAM_MIB, TANDEM, command, linux_files};
use crate::results::Better::{Higher, Lower};
use crate::results::Section;

/// For each VMM: about half of its guest's RAM.
const LIMIT_MIB: u64 = 70;
/// What the guest walks through, which with its kernel is well past the limit.
const WALKED_MIB: u64 = 70;
/// A disk that seeks.
const SLOW_DISK: u32 = 150;

pub const JOBS: [(&str, Job); 3] = [
    ("swap-work job", work_job),
    ("swap-speed job", speed_job),
    ("swap-pingpong job", pingpong_job),
];

pub fn work(context: &Context, section: &mut Section) -> Result {
    emulated::run(context, "swap-work job", Some(SLOW_DISK), section)
}

pub fn speed(context: &Context, section: &mut Section) -> Result {
    let speeds = context.pick([&[0][..], &[50, 400, 0], &[50, 150, 400, 1000, 0]]);
    speeds
        .iter()
        .try_for_each(|&reads| emulated::run(context, "swap-speed job", Some(reads), section))
}

pub fn pingpong(context: &Context, section: &mut Section) -> Result {
    emulated::run(
        context,
        "swap-pingpong job",
        Some(context.pick([0, SLOW_DISK, SLOW_DISK])),
        section,
    )
}

/// A rival's name, its binary, and its value of `--async-pf`.
type Rival<'a> = (&'a str, &'a str, &'a str);

fn rivals(context: &Context) -> Vec<Rival<'_>> {
    let other = context.other_tandem.as_deref().map(|other| ("other", other, "on"));
    [("on", TANDEM, "on"), ("off", TANDEM, "off")].into_iter().chain(other).collect()
}

fn start_in_cgroup(
    group: &Cgroup,
    &(_, binary, switch): &Rival,
    options: &[&str],
    script: &str,
) -> Result<Guest> {
    let [kernel, programs] = linux_files()?;
    // Read here, so that the page cache is not counted against the limit.
    std::fs::read(&kernel)?;
    command(binary, "doctor").output()?;
    let mut vmm = group.command(binary);
    vmm.args(["--async-pf", switch]);
    vmm.args([
        "--kernel",
        &kernel,
        "--memory",
        &RAM_MIB.to_string(),
        "--share",
        &format!("{programs}:ro"),
    ]);
    vmm.args(["--cmdline", "quiet mbox_pp.timeout_ms=100000", "--exec", script]).args(options);
    Guest::start(vmm)
}

/// The pages and the sums a second, for each of `steps`.
fn pressure(context: &Context, rival: &Rival, steps: &[&str]) -> Result<Vec<[f64; 2]>> {
    let (group, seconds) = (Cgroup::new("bench", LIMIT_MIB)?, context.pick([1, 6, 15]));
    let steps = Vec::from_iter(steps.iter().map(|step| format!("{step}={seconds}"))).join(" ");
    let mut guest =
        start_in_cgroup(&group, rival, &[], &format!("./pressure {WALKED_MIB} {steps} say=done"))?;
    guest.until("done")?;
    let rates = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [pages, "pages", "and", sums, ..] => Some([pages.parse().ok()?, sums.parse().ok()?]),
        _ => None,
    };
    Ok(guest.after(": ").filter_map(rates).collect())
}

fn work_job(context: &Context, section: &mut Section) -> Result {
    context.in_turn([5, 9], &rivals(context), |rival @ (name, ..)| {
        let [[pages, sums], [alone, _]] = pressure(context, rival, &["both", "walk"])?[..] else {
            return Err("the guest did not report both steps".into());
        };
        section.record(&format!("sums, {name}"), "/s", Higher, sums);
        section.record(&format!("pages beside them, {name}"), "/s", Higher, pages);
        section.record(&format!("pages alone, {name}"), "/s", Higher, alone);
        Ok(())
    })?;
    section.ratio("sums, on", "sums, off", Higher, Some(1.178));
    section.ratio("pages beside them, on", "pages beside them, off", Higher, None);
    section.ratio("pages alone, on", "pages alone, off", Higher, Some(0.97));
    for work in ["sums", "pages beside them", "pages alone"] {
        section.ratio(&format!("{work}, on"), &format!("{work}, other"), Higher, Some(0.95));
    }
    Ok(())
}

fn speed_job(context: &Context, section: &mut Section) -> Result {
    let reads = std::env::var("TANDEM_HOST_SWAP")?;
    let disk = if reads == "0" { "no limit".into() } else { format!("{reads} reads/s") };
    context.in_turn([3, 5], &rivals(context)[..2], |rival @ (name, ..)| {
        let [[pages, sums]] = pressure(context, rival, &["both"])?[..] else {
            return Err("the guest did not report".into());
        };
        section.record(&format!("{disk}: sums, {name}"), "/s", Higher, sums);
        section.record(&format!("{disk}: pages, {name}"), "/s", Higher, pages);
        Ok(())
    })?;
    for work in ["sums", "pages"] {
        section.ratio(
            &format!("{disk}: {work}, on"),
            &format!("{disk}: {work}, off"),
            Higher,
            None,
        );
    }
    Ok(())
}

/// The guest that answers is under pressure, and the one that asks is not.
fn pingpong_job(context: &Context, section: &mut Section) -> Result {
    let iterations = context.pick([10, 500, 5000]);
    context.in_turn([3, 5], &rivals(context), |rival @ (name, ..)| {
        let (groups, folder) =
            ([Cgroup::new("echo", LIMIT_MIB)?, Cgroup::new("ping", 1024)?], tempfile::tempdir()?);
        let link = folder.path().join("link").to_string_lossy().into_owned();
        let options = ["--mbox-peer", &link, "--lock-shm"];
        let walk = format!(
            "./pressure {WALKED_MIB} say=full walk=10000 | (head -1 | tq cat; sleep 10000)"
        );
        let _echo = start_in_cgroup(&groups[0], rival, &options, &walk)?;
        let exchange = format!(
            "tq cat -l && echo {iterations} >/sys/module/mbox_pp/parameters/iterations && \
            {EXCHANGE} | sed 's/^/stamp /' && echo done"
        );
        let mut ping = start_in_cgroup(&groups[1], rival, &options, &exchange)?;
        ping.until("done")?;
        let stamps = ping.after("stamp ").map(|it| Ok(it.parse()?)).collect::<Result<Vec<_>>>()?;
        section.record_times(name, intervals(&stamps));
        Ok(())
    })?;
    section.ratio("on p50", "off p50", Lower, None);
    section.ratio("on p99", "off p99", Lower, None);
    section.ratio("on p50", "other p50", Lower, Some(1.05));
    Ok(())
}

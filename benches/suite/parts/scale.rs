//! Each job at its usual size and at ten times that. Neither time nor memory may grow faster.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tandem::{Broker, Ivshmem, IvshmemPeer, Vm};

use crate::context::Context;
use crate::error::Result;
use crate::guest::TIMEOUT;
use crate::programs::{PROBE, PUPPET, TANDEM, command, output_of};
use crate::results::Better::Lower;
use crate::results::Section;

/// The first argument with which this program does one job, so that the job has a process to itself.
pub const COMMAND: &str = "--scale-job";

/// Each peer hears of every other, so ten times the peers are a hundred times the work.
const PEERS: &str = "peers of a broker";

type SizedJob = fn(u64) -> Result;

/// What each job counts, its usual size, and the job.
const JOBS: [(&str, u64, SizedJob); 11] = [
    ("vCPUs", 4, |count| probe(&format!("--cpus {count}"))),
    ("MiB of RAM", 256, |size| probe(&format!("--memory {size}"))),
    ("MiB of shared memory", 2, shared_memory),
    ("links", 1, links),
    ("KiB of console output", 16, console),
    ("round trips", 1000, |count| {
        run(command(TANDEM, &format!("pingpong --mode both --iterations {count}")))
    }),
    ("traced round trips", 500, traced),
    ("control requests", 200, control),
    ("guests in one process", 8, guests),
    ("guests in a ring", 3, ring),
    (PEERS, 8, peers),
];

fn run(mut command: Command) -> Result {
    let output = command.stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr)?.into()) }
}

/// Without a role, the probe powers off at once.
fn probe(options: &str) -> Result {
    let mut command = command(TANDEM, options);
    command.args(["--kernel", PROBE]);
    run(command)
}

/// Shared memory must be a power of two, so 20 MiB is rounded up to 32.
fn shared_memory(mib: u64) -> Result {
    probe(&format!("--mbox-peer link --shm {}M", mib.next_power_of_two()))
}

fn links(count: u64) -> Result {
    probe(&String::from_iter((0..count).map(|link| format!("--mbox-peer link{link} "))))
}

/// An order for tests/guest/puppet.c.
fn order(verb: u64, address: u64, value: u64) -> Vec<u8> {
    [1 << 32 | verb, address, value].map(u64::to_le_bytes).concat()
}

fn console(kib: u64) -> Result {
    let (write, flood, sleep_port) = (1, 8, 1 << 63 | 0x600);
    let mut command = Command::new(TANDEM);
    command.args(["--kernel", PUPPET]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut guest = command.spawn()?;
    let orders = [order(flood, 0, kib * 16), order(write, sleep_port, 0x34)].concat();
    guest.stdin.take().ok_or("no input")?.write_all(&orders)?;
    if guest.wait()?.success() { Ok(()) } else { Err("the guest failed".into()) }
}

fn traced(count: u64) -> Result {
    let (trace, probe) = (tandem::Trace::create("trace")?, Vm::builder(PROBE));
    let [ping, echo] =
        [format!("pingpong=ping pingpong_iterations={count}"), "pingpong=echo".into()]
            .map(|role| probe.clone().cmdline(role).trace(&trace));
    tandem::Pair::builder(ping, echo).start()?.a.wait_for("pingpong: done", TIMEOUT)?;
    Ok(trace.finish()?)
}

fn control(count: u64) -> Result {
    let mut guest = command(TANDEM, "--control control --mbox-peer link --kernel");
    let mut guest = guest
        .arg(PUPPET)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    // The socket is there before the guest speaks.
    let mut console = guest.stdout.take().ok_or("no console")?;
    std::io::Read::read_exact(&mut console, &mut [0])?;
    let requests = (0..count).map(|_| "counters").chain(["stop"]);
    std::fs::write(
        "requests",
        String::from_iter(requests.map(|it| format!("{{\"command\":\"{it}\"}}\n"))),
    )?;
    let mut client = command(TANDEM, "ctl control");
    let status = client.stdin(std::fs::File::open("requests")?).stdout(Stdio::null()).status()?;
    if !status.success() {
        guest.kill()?;
    }
    guest.wait()?;
    if status.success() { Ok(()) } else { Err("a request failed".into()) }
}

/// All are up at once, and each is asked for its counters.
fn guests(count: u64) -> Result {
    let start = |_| Vm::builder(PUPPET).link(tandem::Link::local()).start();
    for vm in &(0..count).map(start).collect::<std::result::Result<Vec<_>, _>>()? {
        vm.wait_for("puppet", TIMEOUT)?;
        vm.stats();
    }
    Ok(())
}

/// `tandem run`, until a word has gone round once.
fn ring(count: u64) -> Result {
    let tables = crate::node::ring(usize::try_from(count)?.max(2), 1);
    std::fs::write("tandem.toml", format!("version = 1\n{tables}"))?;
    run(command(TANDEM, "run"))
}

fn peers(count: u64) -> Result {
    let _broker = Broker::builder("server").start()?;
    let join = |_| IvshmemPeer::join(&Ivshmem::socket("server"));
    let peers = (0..count).map(join).collect::<std::result::Result<Vec<_>, _>>()?;
    let (first, last) = peers.first().zip(peers.last()).ok_or("no peers")?;
    last.ring(first.id(), 0)?;
    while first.next(TIMEOUT)? != tandem::IvshmemActivity::Vector(0) {}
    Ok(())
}

/// Does one job, and prints its time in nanoseconds and the most memory of any of its processes in KiB.
pub fn main(arguments: &[String]) -> Result {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, UsageWho, getrlimit, getrusage, setrlimit};

    let [index, size] = arguments else { return Err("a job needs its number and its size".into()) };
    let (_, _, job) = JOBS.get(index.parse::<usize>()?).ok_or("there is no such job")?;
    let (_, most) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, most, most)?;
    let started = Instant::now();
    job(size.parse()?)?;
    let elapsed = started.elapsed();
    // Not this process's `getrusage`, which counts the benchmark that it was forked from.
    let status = std::fs::read_to_string("/proc/self/status")?;
    let own = status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.split_whitespace().next());
    let children = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss();
    println!("{} {}", elapsed.as_nanos(), children.max(own.ok_or("no VmHWM")?.parse()?));
    Ok(())
}

pub fn ten_times(context: &Context, section: &mut Section) -> Result {
    for (index, (what, usual, _)) in JOBS.into_iter().enumerate() {
        let small = context.pick([usual.div_ceil(16), usual, usual]);
        let sizes = [small, small * context.pick([2, 10, 10])];
        context.in_turn([3, 9], &sizes, |size| {
            let (folder, mut job) = (tempfile::tempdir()?, Command::new(std::env::current_exe()?));
            job.args([COMMAND, &index.to_string(), &size.to_string()]).current_dir(&folder);
            let said = output_of(job.stderr(Stdio::inherit()))?;
            let (nanoseconds, kib) = said.split_once(' ').ok_or("a job gave no figures")?;
            let time = Duration::from_nanos(nanoseconds.parse()?).as_secs_f64() * 1000.0;
            section.record(&format!("{size} {what}, time"), "ms", Lower, time);
            section.record(
                &format!("{size} {what}, memory"),
                "MiB",
                Lower,
                kib.parse::<f64>()? / 1024.0,
            );
            Ok(())
        })?;
        for measure in ["time", "memory"] {
            let [small, large] = sizes.map(|size| format!("{size} {what}, {measure}"));
            section.ratio(&large, &small, Lower, Some(if what == PEERS { 100.0 } else { 10.0 }));
        }
    }
    Ok(())
}

//! Round trips between Linux guests.

use std::time::Duration;

use tandem::{Builder, Mode, Pair, Vm};

use super::latency::{HOST_HALT_POLL_US, polling_settings};
use crate::context::Context;
use crate::error::Result;
use crate::guest::TIMEOUT;
use crate::programs::linux_files;
use crate::results::Better::Lower;
use crate::results::Section;

/// Prints the module's time stamps.
pub const EXCHANGE: &str = "echo run >/proc/mbox_pp/control && cat /proc/mbox_pp/samples";

fn guest() -> Result<Builder> {
    Ok(Vm::builder(&linux_files()?[0])
        .memory_bytes(128 << 20)
        .cmdline("quiet mbox_pp.timeout_ms=100000"))
}

fn start(guest: Builder, mode: Mode) -> Result<Pair> {
    let pair = Pair::builder(guest.clone(), guest).modes(mode, mode).start()?;
    Ok(pair.wait_ready(TIMEOUT).map(|()| pair)?)
}

/// The numbers that `command` prints.
fn numbers(vm: &Vm, command: &str) -> Result<Vec<u64>> {
    let output = vm.run(command, TIMEOUT)?;
    if !output.status.success() {
        return Err(format!("{command}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    String::from_utf8(output.stdout)?.split_whitespace().map(|it| Ok(it.parse()?)).collect()
}

pub fn intervals(stamps: &[u64]) -> Vec<u64> {
    stamps.array_windows().map(|[before, after]| after - before).collect()
}

fn exchange(pair: &Pair, iterations: u32) -> Result<Vec<u64>> {
    let command =
        format!("echo {iterations} >/sys/module/mbox_pp/parameters/iterations && {EXCHANGE}");
    Ok(intervals(&numbers(&pair.a, &command)?))
}

/// A boot takes longer than a run, so each setting has all its runs in a row.
pub fn table(context: &Context, section: &mut Section) -> Result {
    for (name, mode, host, guest_polls) in polling_settings(context) {
        let time = Duration::from_micros(HOST_HALT_POLL_US * u64::from(host));
        let pair = start(guest()?.host_halt_poll(time).guest_halt_poll(guest_polls), mode)?;
        context.in_turn([3, 10], &[()], |()| {
            exchange(&pair, context.pick([10, 200, 5000]))
                .map(|times| section.record_times(&name, times))
        })?;
    }
    Ok(())
}

/// The module's two kinds of doorbell.
pub fn doorbell(context: &Context, section: &mut Section) -> Result {
    let pair = start(guest()?, Mode::Both)?;
    context.in_turn([15, 30], &[("port", 'Y'), ("MMIO", 'N')], |(name, value)| {
        let choose = format!("echo {value} >/sys/module/tandem_mbox/parameters/port_doorbells");
        [&pair.a, &pair.b].into_iter().try_for_each(|vm| numbers(vm, &choose).map(drop))?;
        exchange(&pair, context.pick([10, 300, 5000]))
            .map(|times| section.record_times(name, times))
    })?;
    section.ratio("port p50", "MMIO p50", Lower, None);
    Ok(())
}

pub fn wake_up(context: &Context, section: &mut Section) -> Result {
    let (pair, count) = (start(guest()?, Mode::Both)?, context.pick([10, 200, 5000]));
    let ways = [("running", "-p polling"), ("asleep in epoll", "-e"), ("adaptive", "")];
    context.in_turn([3, 10], &ways, |(name, options)| {
        std::thread::scope(|scope| {
            let echo = scope.spawn(|| numbers(&pair.b, &format!("tq -t 100 {options} echo")));
            section.record_times(
                name,
                numbers(&pair.a, &format!("tq -t 100 {options} -r -n {count} ping"))?,
            );
            echo.join().map_err(|_| "the echo's thread panicked")?.map(drop)
        })
    })?;
    section.ratio("asleep in epoll p50", "running p50", Lower, None);
    if context.cpus.len() < 2 {
        section
            .notes
            .push("On one CPU, a running program waits for the other's time slice to end.".into());
    }
    Ok(())
}

//! A VMM's process, and what its guest prints.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::error::Result;

/// Far longer than any wait takes: it only turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Guest {
    child: Child,
    /// The lines of output, each with the time at which it arrived.
    incoming: Receiver<(Instant, String)>,
    lines: Vec<String>,
    program: String,
}

impl Guest {
    /// Starts a process that ends with this one, even if this one is killed.
    pub fn start(mut command: Command) -> Result<Self> {
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        Self::start_without_fork(command)
    }

    /// For a start that is timed. `start` forks, which would add the time to copy this process.
    pub fn start_without_fork(mut command: Command) -> Result<Self> {
        let (output, writer) = std::io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let program = command.get_program().display().to_string();
        let child = command.spawn().map_err(|e| format!("{program}: {e}"))?;
        let (sender, incoming) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(std::io::Result::ok) {
                let _ = sender.send((Instant::now(), String::from_utf8_lossy(&line).trim().into()));
            }
        });
        Ok(Self { child, incoming, lines: Vec::new(), program })
    }

    /// Waits for a line that ends in `text`, and says when it came.
    pub fn until(&mut self, text: &str) -> Result<Instant> {
        self.until_within(text, TIMEOUT)
    }

    pub fn until_within(&mut self, text: &str, timeout: Duration) -> Result<Instant> {
        let deadline = Instant::now() + timeout;
        while let Ok((at, line)) = self.incoming.recv_timeout(deadline - Instant::now()) {
            let is_awaited = line.ends_with(text);
            self.lines.push(line);
            if is_awaited {
                return Ok(at);
            }
        }
        let (program, last) = (&self.program, self.lines.len().saturating_sub(10));
        let last = self.lines[last..].join("\n");
        Err(format!("a guest of {program} did not say {text:?}; its last lines:\n{last}").into())
    }

    /// The text after `prefix` in each line so far that has it.
    pub fn after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.lines.iter().filter_map(move |line| Some(line.split_once(prefix)?.1))
    }

    /// The value of the line `pingpong: NAME VALUE`.
    pub fn number(&self, name: &str) -> Result<f64> {
        let prefix = format!("pingpong: {name} ");
        Ok(self.after(&prefix).next().ok_or_else(|| format!("a guest gave no {name}"))?.parse()?)
    }

    /// Waits for the guest's report, and returns its round trips in nanoseconds.
    pub fn samples(&mut self) -> Result<Vec<u64>> {
        self.until("pingpong: done")?;
        let words = self.after("pingpong: samples ").flat_map(str::split_whitespace);
        let samples =
            words.map(|hex| Ok(u64::from_str_radix(hex, 16)?)).collect::<Result<Vec<_>>>()?;
        if samples.is_empty() { Err("a guest gave no samples".into()) } else { Ok(samples) }
    }

    pub fn proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id())
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.child.id().cast_signed()))?;
        Ok(clock.now()?.into())
    }

    /// The VMM's resident memory in MiB, without the guest's RAM and the shared memory: first all
    /// of it, then the anonymous part, which VMMs cannot share.
    pub fn resident_beside(&self, ram_mib: u64) -> Result<[f64; 2]> {
        let (mut is_guests, mut totals) = (false, [0; 2]);
        for line in std::fs::read_to_string(self.proc("smaps"))?.lines() {
            let kib =
                |name| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok();
            if line.split(' ').next().is_some_and(|first| first.contains('-')) {
                is_guests = line.contains("memfd:tandem-shm");
            }
            // A thread's heap reserves 64 MiB, so the RAM must be larger than that.
            is_guests |= kib("Size:").is_some_and(|size| size.abs_diff(ram_mib << 10) <= 2048);
            for (total, name) in totals.iter_mut().zip(["Rss:", "Anonymous:"]) {
                *total += kib(name).filter(|_| !is_guests).unwrap_or(0);
            }
        }
        Ok(totals.map(|kib| kib as f64 / 1024.0))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Starts `count` processes that only compute, until they are dropped.
pub fn busy_loops(count: usize) -> Result<Vec<Guest>> {
    let start = |_| {
        let mut command = Command::new("sh");
        command.args(["-c", "echo started; while :; do :; done"]);
        let mut process = Guest::start(command)?;
        process.until("started").map(|_| process)
    };
    (0..count).map(start).collect()
}

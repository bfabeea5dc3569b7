//! What every part is given: the size of the run, the host, and the loop in which rivals take turns.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tandem::{Host, Virtualization};

use crate::error::Result;
use crate::results::{HostDescription, Section};

/// A function that measures something, and records it in the section.
pub type Job = fn(&Context, &mut Section) -> Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Smoke,
    Usual,
    Full,
}

pub struct Context {
    pub size: Size,
    /// The value of `--rounds`.
    pub rounds: Option<u16>,
    /// The value of `--against`: another tandem binary, to be measured as a rival.
    pub other_tandem: Option<String>,
    pub host: std::result::Result<Host, tandem::Error>,
    /// The CPUs that this process may use.
    pub cpus: Vec<usize>,
}

impl Context {
    pub fn new(size: Size, rounds: Option<u16>, other_tandem: Option<String>) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        Ok(Self { size, rounds, other_tandem, host: Host::probe(), cpus })
    }

    pub fn host_kind(&self) -> String {
        self.host.as_ref().map_or("no KVM".into(), |host| host.virtualization.to_string())
    }

    pub fn can_boot_linux(&self) -> bool {
        use Virtualization::{Emulated, Hardware};
        self.host.as_ref().is_ok_and(|host| matches!(host.virtualization, Hardware | Emulated))
    }

    pub fn describe_host(&self) -> HostDescription {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let settings = self.host.iter().flat_map(|host| &host.settings);
        HostDescription {
            kind: self.host_kind(),
            cpu: cpu.map_or("an unknown CPU", |it| it.1).into(),
            cpus: self.cpus.len(),
            kernel: read("/proc/sys/kernel/osrelease").trim().into(),
            settings: settings.map(|it| (it.name.into(), it.value.clone())).collect(),
        }
    }

    /// Chooses among the values for `--smoke`, for a usual run, and for `--full`.
    pub fn pick<T: Copy>(&self, values: [T; 3]) -> T {
        values[self.size as usize]
    }

    /// Gives each rival a turn in each round. The array has the rounds of a usual run and of
    /// `--full`. Every other round goes backwards, so that no rival is always first.
    pub fn in_turn<T>(
        &self,
        [usual, full]: [u16; 2],
        rivals: &[T],
        mut turn: impl FnMut(&T) -> Result,
    ) -> Result {
        let rounds = self.rounds.unwrap_or(self.pick([1, usual, full]));
        for round in 0..rounds {
            progress(&format!("round {} of {rounds}", round + 1));
            match round % 2 {
                0 => rivals.iter().try_for_each(&mut turn)?,
                _ => rivals.iter().rev().try_for_each(&mut turn)?,
            }
        }
        Ok(())
    }
}

/// Shows how far a part is. On a terminal each text replaces the last; a log gets one every ten seconds.
pub fn progress(text: &str) {
    thread_local!(static LAST: std::cell::Cell<Instant> = Instant::now().into());
    if std::io::stderr().is_terminal() {
        let _ = write!(std::io::stderr(), "\x1b[K  {text}\r");
    } else if !text.is_empty() && LAST.get().elapsed() > Duration::from_secs(10) {
        LAST.set(Instant::now());
        eprintln!("  {text}");
    }
}

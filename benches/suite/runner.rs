//! Runs a part where it can run: here, or in an emulated host.

use std::io::{IsTerminal, Write};
use std::process::{Command, Stdio};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tandem::{Host, Virtualization};

use crate::Result;
use crate::parts::{self, Part, Place};
use crate::report::Section;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Smoke,
    Usual,
    Full,
}

pub struct Runner {
    pub size: Size,
    rounds: Option<u16>,
    pub host: std::result::Result<Host, tandem::Error>,
    /// Those that this process may use.
    pub cpus: Vec<usize>,
}

fn script(name: &str) -> Command {
    let mut command = Command::new(format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR")));
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{} failed: {}", command.get_program().display(), output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// The bzImage, and the folder of the programs for it. They are built if nothing names them.
pub fn linux_files() -> Result<[String; 2]> {
    let path = |name, builder| std::env::var(name).or_else(|_| output_of(&mut script(builder)));
    Ok([path("TANDEM_GUEST", "build-guest")?, path("TANDEM_PROGRAMS", "build-programs")?])
}

impl Runner {
    pub fn new(size: Size, rounds: Option<u16>) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        Ok(Self { size, rounds, host: Host::probe(), cpus })
    }

    pub fn kind(&self) -> String {
        self.host.as_ref().map_or("no KVM".into(), |host| host.virtualization.to_string())
    }

    fn is(&self, kind: Virtualization) -> bool {
        self.host.as_ref().is_ok_and(|host| host.virtualization == kind)
    }

    /// The value for the smoke test, for a usual run, or for `--full`.
    pub fn pick<T: Copy>(&self, values: [T; 3]) -> T {
        values[self.size as usize]
    }

    pub fn rounds(&self, [usual, full]: [u16; 2]) -> u16 {
        self.rounds.unwrap_or(self.pick([1, usual, full]))
    }

    /// Gives each rival a turn in each round. Every other round goes backwards, so that none is always first.
    pub fn in_turn<T>(
        &self,
        rounds: [u16; 2],
        rivals: &[T],
        mut turn: impl FnMut(&T) -> Result,
    ) -> Result {
        let rounds = self.rounds(rounds);
        for round in 0..rounds {
            progress(&format!("round {} of {rounds}", round + 1));
            match round % 2 {
                0 => rivals.iter().try_for_each(&mut turn)?,
                _ => rivals.iter().rev().try_for_each(&mut turn)?,
            }
        }
        Ok(())
    }

    /// Unless it `is_asked_for`, a part that takes minutes in an emulated host is left out.
    pub fn run(&self, part: &Part, is_asked_for: bool) -> Section {
        let (name, title) = (part.name.into(), part.title.into());
        let mut section = Section { name, title, host: self.kind(), ..Section::default() };
        let runs_linux = self.is(Virtualization::Hardware) || self.is(Virtualization::Emulated);
        let slow =
            format!("it takes minutes in an emulated host; run `cargo bench -- {}`", part.name);
        eprintln!("{} …", part.name);
        let skip = |section: &mut Section, why: &dyn std::fmt::Display| {
            section.not_run("all", why);
            Ok(())
        };
        let result = match (part.place, &self.host) {
            (Place::Here, Err(why)) => skip(&mut section, why),
            (Place::Here, Ok(_)) => (part.run)(self, &mut section),
            (Place::Linux, _) if runs_linux => (part.run)(self, &mut section),
            (Place::Linux | Place::OwnHosts, _) if !is_asked_for => skip(&mut section, &slow),
            (Place::Linux, _) => self.in_emulated_host(part.name, None, &mut section),
            (Place::OwnHosts, _) => (part.run)(self, &mut section),
        };
        progress("");
        section.failed = result.err().map(|error| error.to_string());
        section
    }

    /// Runs `job` in an emulated host, whose swap does `swap_reads` a second.
    pub fn in_emulated_host(
        &self,
        job: &str,
        swap_reads: Option<u32>,
        section: &mut Section,
    ) -> Result {
        let ([kernel, programs], mut command) = (linux_files()?, script("with-kvm"));
        command.arg(std::env::current_exe()?).args(["--bench", "--inside", job]);
        command.args(self.pick([Some("--smoke"), None, Some("--full")]));
        command.args(self.rounds.map(|rounds| format!("--rounds={rounds}")));
        command.env("TANDEM_GUEST", kernel).env("TANDEM_PROGRAMS", programs);
        command.envs(swap_reads.map(|reads| ("TANDEM_HOST_SWAP", reads.to_string())));
        let (done, samples) = serde_json::from_str(&output_of(&mut command)?)?;
        section.merge(done, samples);
        Ok(())
    }

    /// The other half of that.
    pub fn work_inside(&self, job: &str) -> Result {
        let mut section = Section { host: self.kind(), ..Section::default() };
        parts::job(job).ok_or("there is no such job")?(self, &mut section)?;
        Ok(serde_json::to_writer(std::io::stdout().lock(), &(&section, &section.samples))?)
    }
}

/// On a terminal each text replaces the last. A log gets one every ten seconds.
fn progress(text: &str) {
    use std::time::{Duration, Instant};
    thread_local!(static LAST: std::cell::Cell<Instant> = Instant::now().into());
    if std::io::stderr().is_terminal() {
        let _ = write!(std::io::stderr(), "\x1b[K  {text}\r");
    } else if !text.is_empty() && LAST.get().elapsed() > Duration::from_secs(10) {
        LAST.set(Instant::now());
        eprintln!("  {text}");
    }
}

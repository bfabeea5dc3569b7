//! `tandem with-kvm`: any command, on a KVM that can boot Linux.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::SystemTime;

use clap::Args;
use tandem::Outcome;
use tandem_emulator::EmulatedHost;
use tandem_spec::GuestSpec;

use crate::emulation::EmulatedCommand;
use crate::progress::{Waiting, cancellable};
use crate::session::discard_stale_reports;
use crate::status::CommandResult;
use crate::{limits, stdio};

pub const VARIABLES: &str = "\
On hardware KVM, this simply runs the command. These variables change the emulated host:
  TANDEM_EMULATE=1          use it even on hardware KVM
  TANDEM_HOST_MEMORY=SIZE   its memory [default: 4G]
  TANDEM_HOST_KERNEL=FILE   its kernel, such as one in /boot; implies TANDEM_EMULATE
  TANDEM_HOST_SWAP=READS    give it 1 GiB of swap on a disk that does this many reads a second, or
                            any number for 0; also cgroups and tracefs; implies TANDEM_EMULATE";

#[derive(Args)]
pub struct Options {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

pub fn main(Options { words }: Options) -> CommandResult {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|it| !it.is_empty());
    let is_forced = ["TANDEM_EMULATE", "TANDEM_HOST_KERNEL", "TANDEM_HOST_SWAP"].iter().any(is_set);
    if !is_forced && tandem_machine::missing_kvm(&GuestSpec::default()).is_none() {
        let error = Command::new(&words[0]).args(&words[1..]).exec();
        stdio::say(&format!("cannot run {}: {error}", words[0].display()));
        return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
    }
    limits::raise();
    let began = SystemTime::now();
    let status = cancellable(|waiting| emulate(&words, waiting));
    // A command that was cancelled, or never started, may not have replaced its reports.
    if !status.as_ref().is_ok_and(|&status| status < tandem_spec::status::FAILED) {
        discard_stale_reports(&words, Some(began));
    }
    status
}

fn emulate(words: &[OsString], waiting: &Waiting) -> CommandResult {
    let mut terminal = Vec::new();
    if io::stdin().is_terminal() && io::stdout().is_terminal() {
        terminal.extend([0, 1].into_iter().chain(io::stderr().is_terminal().then_some(2)));
    }
    let variables = vec![("TMPDIR".into(), "/dev/shm".into())];
    let command = EmulatedCommand {
        words: words.into(),
        variables,
        has_input: true,
        terminal,
        ..EmulatedCommand::default()
    };
    let ending = command.run(&EmulatedHost::private(waiting)?, waiting)?;
    match (ending.signal.map(|it| it as i32).or(ending.status.signal()), ending.unwritten) {
        (Some(signal), _) => Ok(Outcome::Signalled(signal).exit_status()),
        (None, Some(error)) => Err(error.into()),
        (None, None) => Ok(Outcome::Exited(ending.status).exit_status()),
    }
}

//! `--exec`: from a command to a verdict.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use tandem::{Error, ErrorKind, Outcome, State, Vm};

use crate::status::{self, Verdict};

/// Time that the guest spends paused, or waiting for a peer, does not count.
pub fn await_boot(vm: &Vm, limit: Duration) -> Result<(), Verdict> {
    let (step, mut left) = (limit.min(Duration::from_secs(1)), limit);
    loop {
        match vm.wait_ready(step) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                left -= if vm.state() == State::Running { step.min(left) } else { Duration::ZERO };
                if left.is_zero() {
                    let awaited =
                        headline(&error).replacen(&format!("{step:?}"), &format!("{limit:?}"), 1);
                    return Err(no_status(format!("{awaited}; --boot-timeout sets this limit")));
                }
            }
            result => return result.map_err(|error| explain(vm, &error)),
        }
    }
}

pub fn execute(vm: &Vm, command: &OsStr, stdout: impl Write, stderr: impl Write) -> Verdict {
    match vm.run_streaming(command, Duration::MAX, stdout, stderr) {
        Ok(ended) => {
            // As in a shell. A status that is neither an exit nor a signal must not read as 0.
            let status = ended.code().or(ended.signal().map(|signal| 128 + signal));
            let status =
                status.and_then(|status| u8::try_from(status).ok()).unwrap_or(status::CRASHED);
            Verdict { name: "exited", status, message: format!("the command ended with {ended}") }
        }
        Err(error) if error.kind() == ErrorKind::Agent => no_status(headline(&error)),
        Err(error) => explain(vm, &error),
    }
}

fn explain(vm: &Vm, error: &Error) -> Verdict {
    let message = headline(error);
    match (error.kind(), vm.state()) {
        (
            ErrorKind::Ended,
            State::Ended(Outcome::PoweredOff | Outcome::Reset | Outcome::DebugExit(_)),
        ) => no_status(message),
        (ErrorKind::Ended, State::Ended(outcome)) => Verdict { message, ..outcome.into() },
        (ErrorKind::OutputClosed, _) => Verdict::signalled(Signal::SIGPIPE),
        _ => Verdict::failed(message),
    }
}

fn no_status(message: String) -> Verdict {
    Verdict { name: "no_status", status: status::CRASHED, message }
}

/// Without the console's last lines: the command line shows more of them.
fn headline(error: &Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

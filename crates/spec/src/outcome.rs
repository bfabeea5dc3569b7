//! How a guest, a process or a whole system ended, and the exit status for that.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

use crate::error::{Error, ErrorKind};
use crate::finding::{Finding, FindingKind};

/// The exit statuses that are Tandem's own.
pub mod status {
    /// The run passed.
    pub const SUCCESS: u8 = 0;
    /// An expectation was not met, or a strict run has a finding.
    pub const UNEXPECTED: u8 = 122;
    /// A guest crashed, or ended while it was needed.
    pub const CRASHED: u8 = 123;
    /// The deadline passed.
    pub const TIMED_OUT: u8 = 124;
    /// Tandem or the host failed.
    pub const FAILED: u8 = 125;
}

/// How a guest, an outside process or a whole system ended.
///
/// A guest by itself ends in one of the ways up to [`Found`](Self::Found). The others are what a
/// system makes of its members. A guest that only halts its CPUs has not ended: an interrupt may
/// still wake it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The guest switched itself off.
    PoweredOff,
    /// The guest asked for a reset, and was not to restart at one.
    Reset,
    /// The guest's kernel panicked.
    Panicked,
    /// A vCPU met a fault that it could not deliver.
    TripleFault,
    /// The guest wrote this value to port 0xf4, QEMU's `isa-debug-exit`.
    DebugExit(u32),
    /// The timeout passed.
    TimedOut,
    /// The host stopped it.
    Stopped,
    /// Tandem or the host failed.
    Failed(Error),
    /// This finding fails the guest, whatever its own status was.
    Found(Box<Finding>),
    /// The guest's command, or the outside process, ended with this status.
    Exited(ExitStatus),
    /// The guest gave no status for its command, for this reason.
    NoStatus(Error),
    /// It printed the expected lines, or ended with the expected status.
    Expected,
    /// It printed a forbidden line, or ended without what was expected of it. The text says which.
    Unexpected(String),
    /// It ended in this way while it still had others to serve.
    EndedEarly(Box<Outcome>),
    /// It served the others until they had passed.
    Served,
    /// The POSIX signal with this number ended the run.
    Signalled(i32),
    /// The user quit from the keyboard.
    Quit,
}

impl Outcome {
    /// The status with which the command line exits for this; 0 is a pass.
    pub fn exit_status(&self) -> u8 {
        let after_signal = |number: i32| u8::try_from(number.saturating_add(128)).ok();
        let known = match self {
            Self::PoweredOff | Self::Reset | Self::Expected | Self::Served => Some(status::SUCCESS),
            Self::Found(finding) if finding.kind == FindingKind::Oops => Some(status::CRASHED),
            Self::Unexpected(_) | Self::Found(_) => Some(status::UNEXPECTED),
            Self::Panicked | Self::TripleFault | Self::NoStatus(_) | Self::EndedEarly(_) => None,
            Self::TimedOut => Some(status::TIMED_OUT),
            Self::Failed(_) => Some(status::FAILED),
            // As in QEMU, so it is never 0.
            Self::DebugExit(value) => Some((value << 1 | 1).to_le_bytes()[0]),
            // As in a shell. A status that is neither an exit nor a signal must not read as 0.
            Self::Exited(ended) => match ended.code() {
                Some(code) => u8::try_from(code).ok(),
                None => ended.signal().and_then(after_signal),
            },
            Self::Signalled(number) => after_signal(*number),
            Self::Stopped => after_signal(Signal::SIGTERM as i32),
            Self::Quit => after_signal(Signal::SIGINT as i32),
        };
        known.unwrap_or(status::CRASHED)
    }

    /// Its name in the `outcome` field of a result file, such as `"poweroff"`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::PoweredOff => "poweroff",
            Self::Reset => "reset",
            Self::Panicked => "panic",
            Self::TripleFault => "triple_fault",
            Self::DebugExit(_) => "debug_exit",
            Self::TimedOut => "timeout",
            Self::Stopped => "stopped",
            Self::Failed(_) => "failed",
            Self::Found(_) => "finding",
            Self::Exited(_) => "exited",
            Self::NoStatus(_) => "no_status",
            Self::Expected => "expected",
            Self::Unexpected(_) => "unexpected",
            Self::EndedEarly(_) => "ended_early",
            Self::Served => "served",
            Self::Signalled(_) => "signal",
            Self::Quit => "quit",
        }
    }
}

/// The outcome of a run that `error` cut short.
impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::Stopped => Self::Stopped,
            // As for any program whose reader has gone.
            ErrorKind::OutputClosed => Self::Signalled(Signal::SIGPIPE as i32),
            _ => Self::Failed(error),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PoweredOff => f.write_str("the guest powered off"),
            Self::Reset => f.write_str("the guest asked for a reset"),
            Self::Panicked => f.write_str("the guest's kernel panicked"),
            Self::TripleFault => f.write_str("the guest crashed with a triple fault"),
            Self::DebugExit(value) => {
                write!(f, "the guest wrote {value:#x} to the debug exit port")
            }
            Self::TimedOut => f.write_str("the timeout passed"),
            Self::Stopped => f.write_str("the guest was stopped"),
            Self::Failed(error) | Self::NoStatus(error) => error.fmt(f),
            Self::Found(finding) => write!(f, "failed by a finding of the kind {}", finding.kind),
            Self::Exited(ended) => write!(f, "the command ended with {ended}"),
            Self::Expected => f.write_str("it did what was expected"),
            Self::Unexpected(why) => f.write_str(why),
            Self::EndedEarly(how) => write!(f, "{how} before the others had passed"),
            Self::Served => f.write_str("it served until the others had passed"),
            Self::Signalled(number) => match Signal::try_from(*number) {
                Ok(signal) => write!(f, "ended by {signal}"),
                Err(_) => write!(f, "ended by signal {number}"),
            },
            Self::Quit => f.write_str("quit from the keyboard"),
        }
    }
}

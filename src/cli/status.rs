//! Exit statuses, and the verdict behind one.

use nix::sys::signal::Signal;
use tandem::{ErrorKind, Outcome};

pub const SUCCESS: u8 = 0;
pub const CRASHED: u8 = 123;
pub const TIMED_OUT: u8 = 124;
pub const FAILED: u8 = 125;

/// A command's exit status, or the reason for [`FAILED`].
pub type CommandResult<T = u8> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// How a run ended, for people and for programs.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// The `outcome` field of a result file.
    pub name: &'static str,
    pub status: u8,
    pub message: String,
}

impl Verdict {
    pub fn failed(message: impl ToString) -> Self {
        Self { name: "failed", status: FAILED, message: message.to_string() }
    }

    pub fn signalled(signal: Signal) -> Self {
        Self { name: "signal", status: 128 + signal as u8, message: format!("ended by {signal}") }
    }

    /// At a request on the control socket, which counts as SIGTERM does.
    pub fn stopped() -> Self {
        Self {
            name: "stopped",
            message: "stopped through the control socket".into(),
            ..Self::signalled(Signal::SIGTERM)
        }
    }

    /// For output that could not be passed on.
    pub fn unwritten(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::BrokenPipe => Self::signalled(Signal::SIGPIPE),
            _ => Self::failed(format!("cannot write the guest's output: {error}")),
        }
    }

    /// A command, or a guest that chose its status, has spoken for itself.
    pub fn needs_words(&self) -> bool {
        self.status != SUCCESS && !matches!(self.name, "exited" | "debug_exit")
    }

    /// Whether the guest's console may hold the reason.
    pub fn shows_console(&self) -> bool {
        self.needs_words() && matches!(self.status, CRASHED | TIMED_OUT | FAILED)
    }

    /// The escape key counts as Ctrl-C does elsewhere: the guest did not finish.
    pub fn quit() -> Self {
        Self {
            name: "quit",
            message: "quit from the keyboard".into(),
            ..Self::signalled(Signal::SIGINT)
        }
    }
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Self {
        let (name, status) = match &outcome {
            Outcome::PoweredOff => ("poweroff", SUCCESS),
            Outcome::Reset => ("reset", SUCCESS),
            Outcome::Panicked => ("panic", CRASHED),
            Outcome::TripleFault => ("triple_fault", CRASHED),
            // As in QEMU, so it is never 0.
            Outcome::DebugExit(value) => ("debug_exit", (value << 1 | 1).to_le_bytes()[0]),
            Outcome::TimedOut => ("timeout", TIMED_OUT),
            Outcome::Stopped => ("stopped", FAILED),
            _ => ("failed", FAILED),
        };
        Self { name, status, message: outcome.to_string() }
    }
}

impl From<tandem::Error> for Verdict {
    fn from(error: tandem::Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut => Self { message: error.to_string(), ..Outcome::TimedOut.into() },
            _ => Self::failed(error),
        }
    }
}

//! The threads that follow a guest of a system: they run its command and pass its console on.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_findings::{LineSplitter, QUIET};
use tandem_spec::{Error, ErrorKind, GuestSpec, Outcome};

use super::judge::Judge;
use super::output::Outputs;
use super::referee::Referee;
use super::starting_line::ReadyTicket;
use crate::guest::{Console, Guest, State, pass_input};
use crate::stop::deadline_after;

pub(super) struct GuestWatch {
    pub(super) guest: Arc<Guest>,
    pub(super) spec: GuestSpec,
    pub(super) judge: Arc<Judge>,
    pub(super) console_lines: Option<Arc<Mutex<LineSplitter>>>,
    pub(super) outputs: Arc<Outputs>,
}

impl GuestWatch {
    /// Tells the judge of the end of the command, if there is one, and of the end of the guest.
    pub(super) fn run(self, mut ticket: Option<ReadyTicket>) {
        let outcome = loop {
            let restores = self.guest.restores();
            match &self.spec.exec {
                // After a restore, the command is due again unless it had passed by the checkpoint.
                Some(command) if !self.judge.has_passed() => {
                    let ended = self.run_command(command, &mut ticket);
                    let outcome = ended.unwrap_or_else(|error| self.explain(error));
                    self.see_end(self.guest.kernel_watch().overrule(outcome));
                }
                None if ticket.is_some() && matches!(self.await_boot(), Ok(None)) => {
                    ticket.take().into_iter().for_each(ReadyTicket::arrive);
                }
                _ => {}
            }
            ticket = None;
            // A guest whose command has passed stays up for its peers, and may still crash.
            if let Some(outcome) = self.await_end(restores) {
                break outcome;
            }
        };
        self.see_end(outcome.clone());
        // Taking the guest down can fail too.
        let last = self.guest.wait();
        if last != outcome {
            self.judge.see_end(last);
        }
    }

    /// `None` if the guest is restored instead.
    fn await_end(&self, restores: u64) -> Option<Outcome> {
        while self.guest.restores() == restores {
            let look_again = self.console_lines.as_ref().and(deadline_after(QUIET));
            match (self.guest.wait_for_outcome(look_again, restores), &self.console_lines) {
                (Some(outcome), _) => return Some(outcome),
                (None, Some(lines)) if self.guest.state() == State::Running => {
                    lines.lock().flush_if_quiet()
                }
                (None, _) => {}
            }
        }
        None
    }

    fn see_end(&self, outcome: Outcome) {
        // Where the host has cut a line short, it is not what the guest meant to print.
        if let (Some(lines), false) = (&self.console_lines, outcome == Outcome::Stopped) {
            lines.lock().flush();
        }
        self.judge.see_end(outcome);
    }

    fn run_command(
        &self,
        command: &OsStr,
        ticket: &mut Option<ReadyTicket>,
    ) -> Result<Outcome, Error> {
        let [mut stdout, mut stderr] = self.outputs.open(|| self.judge.lines());
        let input = self.spec.stdin.then(pass_input).transpose()?;
        loop {
            if let Some(no_status) = self.await_boot()? {
                return Ok(no_status);
            }
            self.judge.see_agent();
            if let Some(ticket) = ticket.take() {
                ticket.wait_for_the_others();
            }
            let ended =
                self.guest.execute(command, Duration::MAX, input.clone(), &mut stdout, &mut stderr);
            let flushed = stdout.flush().and(stderr.flush()).map_err(unwritten);
            match ended {
                Ok(status) => return flushed.map(|()| Outcome::Exited(status)),
                Err(error) if error.kind() == ErrorKind::Agent => {
                    return Ok(Outcome::NoStatus(error));
                }
                // The guest has restarted, so the command runs again, as a start-up script would.
                Err(error) if error.kind() == ErrorKind::Ended && !self.has_ended() => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn has_ended(&self) -> bool {
        matches!(self.guest.state(), State::Ended(_))
    }

    /// Returns an outcome if the boot takes too long. Time that the guest spends paused, or waiting
    /// for a peer, does not count.
    fn await_boot(&self) -> Result<Option<Outcome>, Error> {
        let limit = self.spec.boot_limit();
        let (step, mut left) = (limit.min(Duration::from_secs(1)), limit);
        loop {
            match self.guest.await_agent(deadline_after(step), limit) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    if self.guest.state() == State::Running {
                        left = left.saturating_sub(step);
                    }
                    if left.is_zero() {
                        return Ok(Some(Outcome::NoStatus(
                            error.followed_by("; --boot-timeout sets this limit"),
                        )));
                    }
                }
                result => return result.map(|()| None),
            }
        }
    }

    /// The outcome of a command that `error` kept from giving its status.
    fn explain(&self, error: Error) -> Outcome {
        match (error.kind(), self.guest.state()) {
            (
                ErrorKind::Ended,
                State::Ended(Outcome::PoweredOff | Outcome::Reset | Outcome::DebugExit(_)),
            ) => Outcome::NoStatus(error),
            (ErrorKind::Ended, State::Ended(Outcome::Found(_))) => Outcome::NoStatus(error),
            (ErrorKind::Ended, State::Ended(outcome)) => outcome,
            _ => error.into(),
        }
    }
}

/// Copies a console to its end on a thread, and ends the run if that fails.
pub(super) fn pass_console(
    referee: &Arc<Referee>,
    console: Console,
    to: Box<dyn Write + Send>,
) -> Result<(), Error> {
    let on_error = referee.clone();
    console.set_piped();
    referee.spawn("tandem-stdout", move || {
        if let Err(error) = copy_console(console, to) {
            on_error.interrupt(unwritten(error).into());
        }
    })
}

fn copy_console(mut console: Console, mut to: Box<dyn Write + Send>) -> io::Result<()> {
    let mut bytes = vec![0; 16 << 10];
    while let count @ 1.. = console.read(&mut bytes)? {
        to.write_all(&bytes[..count])?;
        // A UART gives one byte at a time. The pause lets them gather into fewer writes.
        if count < 1024 {
            std::thread::sleep(Duration::from_micros(500));
        }
    }
    to.flush()
}

fn unwritten(error: io::Error) -> Error {
    Error::output(error).about("cannot write the guest's output")
}

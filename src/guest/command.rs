//! Shell commands in a guest.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Output};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_devices::stream::WaitError;
use tandem_machine::NO_AGENT;
use tandem_spec::{Error, ErrorKind};

use super::Guest;
use super::agent::{Agent, AgentError, InputRequest, LONGEST_COMMAND};
use super::shared::Phase;
use crate::stop::deadline_after;

/// What [`Guest::run`] keeps of each output.
const LONGEST_OUTPUT: usize = 64 << 20;

pub(crate) const AGENT_NEEDS: &str = "its init must be Tandem's: name no kernel, or give yours as its \
    initrd the initramfs.cpio beside the file that `tandem guest build` prints";

impl Guest {
    /// Runs `command` with the guest's `/bin/sh -c`, and returns its status, output and errors.
    ///
    /// The command arrives byte for byte, has no input, and starts in the first
    /// [share](crate::Builder::share) or in `/`. Commands take turns; one that ends in `&` leaves its
    /// job running. A status other than 0 is no error.
    ///
    /// `timeout` includes the rest of the boot. When it passes, or an output grows past 64 MiB,
    /// the command is killed and the guest can take the next. If the guest restarts while the command
    /// runs, the error is of the kind [`Ended`](ErrorKind::Ended).
    ///
    /// An oops is an error of the kind [`Finding`](ErrorKind::Finding), with the report. So is any
    /// other [finding](Self::findings) in a [strict](crate::Builder::strict) guest, unless the
    /// command itself has failed. Each is returned once.
    pub fn run(&self, command: impl AsRef<OsStr>, timeout: Duration) -> Result<Output, Error> {
        let (mut stdout, mut stderr) = (Bounded(Vec::new()), Bounded(Vec::new()));
        let status = self.run_streaming(command, timeout, &mut stdout, &mut stderr)?;
        Ok(Output { status, stdout: stdout.0, stderr: stderr.0 })
    }

    /// As [`run`](Self::run), but hands over output as it comes, however much there is. The guest
    /// waits for a slow writer, and an error from one kills the command.
    pub fn run_streaming(
        &self,
        command: impl AsRef<OsStr>,
        timeout: Duration,
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<ExitStatus, Error> {
        let status = self.execute(command.as_ref(), timeout, None, &mut stdout, &mut stderr);
        let only_oops = !status.as_ref().is_ok_and(ExitStatus::success);
        self.shared.watch.take_new_failure(only_oops)?;
        status.map_err(|error| self.with_console(error))
    }

    /// Waits until the guest has booted, loaded its modules and mounted its shares. If the guest
    /// restarts meanwhile, it waits for the new boot.
    pub fn wait_ready(&self, timeout: Duration) -> Result<(), Error> {
        self.await_agent(deadline_after(timeout), timeout).map_err(|error| self.with_console(error))
    }

    /// [`Self::run_streaming`], without the console in its error.
    pub(crate) fn execute(
        &self,
        command: &OsStr,
        timeout: Duration,
        input: Option<SyncSender<InputRequest>>,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<ExitStatus, Error> {
        let bytes = &[&self.shared.exports, command.as_bytes()].concat();
        if bytes.len() > LONGEST_COMMAND || bytes.contains(&0) {
            let why = format!(
                "a command has at most {LONGEST_COMMAND} bytes with its variables, none of them NUL"
            );
            return Err(Error::config(why));
        }
        let start: String = command.to_string_lossy().chars().take(60).collect();
        let (awaited, deadline) = (format!("the status of {start:?}"), deadline_after(timeout));
        self.with_agent(&awaited, deadline, timeout, |agent| {
            if agent.is_outdated() && (input.is_some() || self.shared.has_rootfs) {
                let why =
                    "this guest's initramfs is too old for `stdin` and `rootfs`; build it again";
                return Err(AgentError::Broken(why.into()));
            }
            let mut stdout = self.shared.watch.output(stdout);
            let status = agent.run(bytes, deadline, input, &mut stdout, stderr);
            stdout.finish();
            status
        })
    }

    /// [`Self::wait_ready`], without the console in its error. That error names `timeout`.
    pub(crate) fn await_agent(
        &self,
        deadline: Option<Instant>,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.with_agent("the guest to be ready", deadline, timeout, |_| Ok(()))
    }

    /// Calls `work` once an agent is ready. Until then, a restart only means a longer wait.
    pub(super) fn with_agent<T>(
        &self,
        awaited: &str,
        deadline: Option<Instant>,
        timeout: Duration,
        work: impl FnOnce(&mut Agent) -> Result<T, AgentError>,
    ) -> Result<T, Error> {
        self.shared.progress.lock().agent_users += 1;
        let result = self.hold_agent(awaited, deadline, timeout, work);
        self.shared.progress.lock().agent_users -= 1;
        // The guest's own thread reads the channel from here on.
        self.shared.watch.needs_service.raise();
        result
    }

    fn hold_agent<T>(
        &self,
        awaited: &str,
        deadline: Option<Instant>,
        timeout: Duration,
        work: impl FnOnce(&mut Agent) -> Result<T, AgentError>,
    ) -> Result<T, Error> {
        let Some(mut current) = self.shared.progress.lock().agent.clone() else {
            return Err(Error::config(NO_AGENT));
        };
        let (error, has_greeted) = loop {
            let Some(mut agent) =
                deadline.map_or_else(|| Some(current.lock()), |at| current.try_lock_until(at))
            else {
                return Err(self.wait_failed(
                    WaitError::TimedOut,
                    "another command to end",
                    timeout,
                ));
            };
            let error = match agent.ready(deadline) {
                Err(error) => error,
                Ok(()) => match work(&mut agent) {
                    Ok(result) => return Ok(result),
                    Err(closed @ AgentError::Wait(WaitError::Closed)) => {
                        drop(agent);
                        if self.next_agent(&current, None).is_err() {
                            break (closed, true);
                        }
                        let why = format!("the guest restarted while waiting for {awaited}");
                        return Err(Error::new(ErrorKind::Ended, why));
                    }
                    Err(error) => break (error, true),
                },
            };
            let has_greeted = agent.has_greeted();
            drop(agent);
            let AgentError::Wait(WaitError::Closed) = error else { break (error, has_greeted) };
            match self.next_agent(&current, deadline) {
                Ok(next) => current = next,
                Err(why) => break (why.into(), has_greeted),
            }
        };
        Err(match error {
            AgentError::Wait(why) if has_greeted => self.wait_failed(why, awaited, timeout),
            AgentError::Wait(why) => {
                self.wait_failed(why, &format!("the guest's agent ({AGENT_NEEDS})"), timeout)
            }
            AgentError::Broken(why) => Error::new(ErrorKind::Agent, why),
            AgentError::Output(error) => {
                Error::output(error).about("cannot pass on the command's output")
            }
        })
    }

    /// Waits for the agent of the boot after that of `former`, whose ports have closed.
    fn next_agent(
        &self,
        former: &Arc<Mutex<Agent>>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Mutex<Agent>>, WaitError> {
        let next =
            self.shared.wait_for(deadline, |progress| match (&progress.phase, &progress.agent) {
                (Phase::Ending(_) | Phase::Ended(_), _) => Some(Err(WaitError::Closed)),
                (_, Some(agent)) if !Arc::ptr_eq(agent, former) => Some(Ok(agent.clone())),
                _ => None,
            });
        next.unwrap_or(Err(WaitError::TimedOut))
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_OUTPUT {
            return Err(io::Error::other("it is longer than 64 MiB; use Guest::run_streaming"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

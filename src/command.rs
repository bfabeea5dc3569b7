//! Shell commands in a guest.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Output};
use std::time::{Duration, Instant};

use tandem_devices::stream::Unmet;

use crate::agent::{Agent, Fault, LONGEST_COMMAND};
use crate::{Error, ErrorKind, Vm, deadline_after};

/// What [`Vm::run`] keeps of each output.
const LONGEST_OUTPUT: usize = 64 << 20;

const AGENT_NEEDS: &str = "its init must be Tandem's: boot the kernel from scripts/build-guest, or \
    give another one the initramfs.cpio from there as its initrd";

impl Vm {
    /// Runs `command` with the guest's `/bin/sh -c`, and returns its status, output and errors.
    ///
    /// The command arrives byte for byte, has no input, and starts in the first
    /// [share](crate::Builder::share) or in `/`. Commands take turns; one that ends in `&` leaves its
    /// job running. A status other than 0 is no error.
    ///
    /// `timeout` includes the rest of the boot. When it passes, or an output grows past 64 MiB,
    /// the command is killed and the guest can take the next.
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
        let bytes = command.as_ref().as_bytes();
        if bytes.len() > LONGEST_COMMAND || bytes.contains(&0) {
            let why = format!("a command has at most {LONGEST_COMMAND} bytes, none of them NUL");
            return Err(Error::new(ErrorKind::Config, why));
        }
        let start: String = command.as_ref().to_string_lossy().chars().take(60).collect();
        self.with_agent(&format!("the status of {start:?}"), timeout, |agent, deadline| {
            agent.run(bytes, deadline, &mut stdout, &mut stderr)
        })
    }

    /// Waits until the guest has booted, loaded its modules and mounted its shares.
    pub fn wait_ready(&self, timeout: Duration) -> Result<(), Error> {
        self.with_agent("the guest to be ready", timeout, Agent::ready)
    }

    fn with_agent<T>(
        &self,
        awaited: &str,
        timeout: Duration,
        work: impl FnOnce(&mut Agent, Option<Instant>) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        let Some(agent) = &self.agent else {
            let why = "this guest cannot run commands: it is not Linux, or its agent is turned off";
            return Err(Error::new(ErrorKind::Config, why));
        };
        let deadline = deadline_after(timeout);
        let Some(mut agent) =
            deadline.map_or_else(|| Some(agent.lock()), |at| agent.try_lock_until(at))
        else {
            return Err(self.unmet(Unmet::TimedOut, "another command to end", timeout));
        };
        work(&mut agent, deadline).map_err(|fault| match fault {
            Fault::Unmet(unmet) if agent.has_greeted() => self.unmet(unmet, awaited, timeout),
            Fault::Unmet(unmet) => {
                self.unmet(unmet, &format!("the guest's agent ({AGENT_NEEDS})"), timeout)
            }
            Fault::Broken(why) => Error::new(ErrorKind::Agent, why),
            Fault::Output(error) => {
                let is_closed = error.kind() == io::ErrorKind::BrokenPipe;
                let kind = if is_closed { ErrorKind::OutputClosed } else { ErrorKind::Output };
                Error::new(kind, format!("cannot pass on the command's output: {error}"))
            }
        })
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_OUTPUT {
            return Err(io::Error::other("it is longer than 64 MiB; use Vm::run_streaming"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

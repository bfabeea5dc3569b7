use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use tandem_devices::stream::{Stream, Unmet};

use crate::{Error, ErrorKind, Vm, deadline_after};

/// Lines of the console that a failed wait shows.
const LAST_LINES: usize = 25;

/// A guest's first serial port, as a stream. All clones and [`Vm::wait_for`] share one position in
/// its output.
///
/// Reading waits for output, and meets the end of the file once the guest has ended. Writing
/// types; it waits while 1 MiB is queued, and fails with `BrokenPipe` once the guest has ended.
#[derive(Clone)]
pub struct Console(Arc<Stream>);

impl Console {
    /// The last `count` lines of output, read or not, with control characters other than tabs
    /// left out. The console keeps 1 MiB.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0.tail(count.saturating_mul(500))).into_owned();
        let printable = |line: &str| line.replace(|it: char| it.is_control() && it != '\t', "");
        let mut lines: Vec<_> = text.lines().rev().take(count).map(printable).collect();
        lines.reverse();
        lines
    }
}

impl Read for Console {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if into.is_empty() {
            return Ok(0);
        }
        self.0.read(into.len(), None).unwrap_or_default().as_slice().read(into)
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .write(bytes, None)
            .map_err(|_| io::Error::new(io::ErrorKind::BrokenPipe, "the guest has ended"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Console {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Console").finish_non_exhaustive()
    }
}

impl Vm {
    /// The guest's console.
    pub fn console(&self) -> Console {
        Console(self.machine.console().clone())
    }

    /// Waits until the console prints `text`, and returns the output up to its end. The next wait
    /// starts there; after one that fails, it starts where that one did.
    ///
    /// Linux ends its lines with `\r\n`, and its shell echoes what is typed.
    pub fn wait_for(&self, text: &str, timeout: Duration) -> Result<String, Error> {
        match self.machine.console().read_through(text.as_bytes(), deadline_after(timeout)) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(unmet) => Err(self.unmet(unmet, &format!("{text:?} on the console"), timeout)),
        }
    }

    /// Types `text` at the console, without waiting for the guest to read it. Linux gets it once
    /// it has opened the port. Fails if more than 1 MiB would be queued.
    pub fn type_text(&self, text: impl AsRef<[u8]>) -> Result<(), Error> {
        let mut rest = text.as_ref();
        while !rest.is_empty() {
            let written = self.machine.console().write(rest, deadline_after(Duration::ZERO));
            rest = &rest[written
                .map_err(|why| self.unmet(why, "the guest to read its input", Duration::ZERO))?..];
        }
        Ok(())
    }

    /// Says why a wait for `awaited` failed, with the console's last lines.
    pub(crate) fn unmet(&self, unmet: Unmet, awaited: &str, timeout: Duration) -> Error {
        let (kind, mut message) = match unmet {
            Unmet::TimedOut => {
                (ErrorKind::TimedOut, format!("gave up after {timeout:?} waiting for {awaited}"))
            }
            Unmet::Closed => {
                (ErrorKind::Ended, format!("{} while waiting for {awaited}", self.wait()))
            }
        };
        let lines = self.console().last_lines(LAST_LINES);
        message +=
            if lines.is_empty() { "\nthe console is empty" } else { "\nthe console's last lines:" };
        message.extend(lines.iter().flat_map(|line| ["\n  | ", line]));
        Error::new(kind, message)
    }
}

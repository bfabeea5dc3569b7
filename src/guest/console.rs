//! A guest's first serial port, from the host.

use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use tandem_devices::stream::{Stream, WaitError};
use tandem_spec::{Error, ErrorKind};

use super::Guest;
use crate::stop::deadline_after;

/// Lines of the console that a failed wait shows.
const LAST_LINES: usize = 25;

/// A guest's first serial port, as a stream. All clones and [`Guest::wait_for`] share one position in
/// its output, which goes on across restarts.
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

    /// Says that its reader passes all output on.
    pub(crate) fn set_piped(&self) {
        self.0.set_piped();
    }

    /// The last `count` bytes of output, read or not.
    pub(crate) fn tail(&self, count: usize) -> Vec<u8> {
        self.0.tail(count)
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

impl Guest {
    /// The guest's console.
    pub fn console(&self) -> Console {
        Console(self.shared.console.clone())
    }

    /// The name and the console of each of its remote processors.
    pub fn remote_consoles(&self) -> impl Iterator<Item = (&str, Console)> {
        self.shared.remotes.iter().map(|remote| (&*remote.name, Console(remote.console.clone())))
    }

    /// Waits until the console prints `text`, and returns the output up to its end. The next wait
    /// starts there; after one that fails, it starts where that one did.
    ///
    /// Linux ends its lines with `\r\n`, and its shell echoes what is typed.
    pub fn wait_for(&self, text: &str, timeout: Duration) -> Result<String, Error> {
        match self.shared.console.read_through(text.as_bytes(), deadline_after(timeout)) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(why) => {
                let awaited = format!("{text:?} on the console");
                Err(self.with_console(self.wait_failed(why, &awaited, timeout)))
            }
        }
    }

    /// Waits for console output past `position`, and takes it from no other reader. Returns what is
    /// still kept of it, and the position of its end.
    #[doc(hidden)]
    pub fn console_since(
        &self,
        position: usize,
        timeout: Duration,
    ) -> Result<(Vec<u8>, usize), Error> {
        let output = self.shared.console.since(position, deadline_after(timeout));
        output.map_err(|why| self.wait_failed(why, "output on the console", timeout))
    }

    /// Types `text` at the console, without waiting for the guest to read it. Linux gets it once
    /// it has opened the port. Fails if more than 1 MiB would be queued.
    pub fn type_text(&self, text: impl AsRef<[u8]>) -> Result<(), Error> {
        let mut rest = text.as_ref();
        while !rest.is_empty() {
            let written = self.shared.console.write(rest, deadline_after(Duration::ZERO));
            let failed = |why| self.wait_failed(why, "the guest to read its input", Duration::ZERO);
            rest = &rest[written.map_err(|why| self.with_console(failed(why)))?..];
        }
        Ok(())
    }

    /// Says why a wait of `timeout` for `awaited` failed.
    pub(super) fn wait_failed(&self, why: WaitError, awaited: &str, timeout: Duration) -> Error {
        match why {
            WaitError::TimedOut => Error::timed_out(timeout, awaited),
            WaitError::Closed => {
                Error::new(ErrorKind::Ended, format!("{} while waiting for {awaited}", self.wait()))
            }
        }
    }

    /// Adds the console's last lines to the error of a wait, since they usually hold the reason.
    pub(super) fn with_console(&self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Ended) {
            return error;
        }
        match self.console().last_lines(LAST_LINES).as_slice() {
            [] => error.followed_by("\nthe console is empty"),
            lines => error
                .followed_by(format!("\nthe console's last lines:\n  | {}", lines.join("\n  | "))),
        }
    }
}

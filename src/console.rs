use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Arc;

use tandem_devices::serial::SerialPort;

/// A guest's first serial port. Clones share one position in its output.
///
/// Reading waits for output, and meets the end of the file once the guest has ended. Writing
/// types; it waits while 1 MiB is queued, and fails with `BrokenPipe` once the guest has ended.
#[derive(Clone)]
pub struct Console(pub(crate) Arc<SerialPort>);

impl Read for Console {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(if into.is_empty() { 0 } else { self.0.read_output(into) })
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write_input(bytes) {
            0 if !bytes.is_empty() => {
                Err(io::Error::new(io::ErrorKind::BrokenPipe, "the guest has ended"))
            }
            count => Ok(count),
        }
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

//! The standard streams. Any of them may block for ever, so each gets a thread that nobody joins.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::terminal::{self, EscapeKey};

/// How long a command that was stopped waits for the reader of its output.
const READER_TIMEOUT: Duration = Duration::from_secs(3);

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(format!("tandem-{name}")).spawn(work).map(drop)
}

/// Prints one of Tandem's own messages on standard error.
pub fn say(message: &str) {
    write_errors(format!("tandem: {message}\n"));
}

/// As [`say`], for a process that must have one thread. It waits for the reader.
pub fn say_on_this_thread(message: &str) {
    let _ = Raw(io::stderr()).write_all(format!("tandem: {message}\n").as_bytes());
}

/// Gives up if nobody reads standard error for a second.
pub fn write_errors(text: String) {
    let (alive, done) = mpsc::channel::<()>();
    let copy = text.clone();
    let spawned = spawn("stderr", move || {
        let _ = Raw(io::stderr()).write_all(copy.as_bytes());
        drop(alive);
    });
    match spawned {
        Ok(()) => _ = done.recv_timeout(Duration::from_secs(1)),
        Err(_) => _ = Raw(io::stderr()).write_all(text.as_bytes()),
    }
}

/// Waits for a message from a thread that writes to a stream. The stream's reader may stall, so once
/// `is_stopped` holds, the wait is limited. `None` if it has run out, or all senders are gone.
pub fn await_writer<T>(messages: &Receiver<T>, is_stopped: impl Fn() -> bool) -> Option<T> {
    loop {
        let was_stopped = is_stopped();
        match messages.recv_timeout(READER_TIMEOUT) {
            Err(RecvTimeoutError::Timeout) if !was_stopped => {}
            received => return received.ok(),
        }
    }
}

/// A stream with no buffer and no lock, which waits even if its descriptor is non-blocking.
pub struct Raw<F>(pub F);

impl<F: AsFd> Raw<F> {
    fn retrying(
        &self,
        ready: PollFlags,
        mut call: impl FnMut(BorrowedFd) -> nix::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(self.0.as_fd()) {
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    _ = poll(&mut [PollFd::new(self.0.as_fd(), ready)], PollTimeout::NONE);
                }
                result => return Ok(result?),
            }
        }
    }
}

impl<F: AsFd> Read for Raw<F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.retrying(PollFlags::POLLIN, |fd| nix::unistd::read(fd, into))
    }
}

impl<F: AsFd> Write for Raw<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retrying(PollFlags::POLLOUT, |fd| nix::unistd::write(fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Why the copying of standard input ended.
#[derive(PartialEq, Eq)]
pub enum InputEnd {
    Closed,
    Quit,
}

/// Copies standard input to the guest, looking for the escape key if there is one.
pub fn copy_input(mut to: impl Write, mut escape: Option<EscapeKey>) -> InputEnd {
    let mut bytes = [0; 4096];
    loop {
        let typed = match Raw(io::stdin()).read(&mut bytes) {
            Ok(count @ 1..) => &bytes[..count],
            // Nothing tells a running job that `fg` has given it the terminal.
            Err(_) if terminal::is_in_background() => {
                while terminal::is_in_background() {
                    std::thread::sleep(Duration::from_millis(200));
                }
                terminal::resume();
                continue;
            }
            Ok(0) | Err(_) => return InputEnd::Closed,
        };
        let written = match escape.as_mut().map(|key| key.filter(typed)) {
            None => to.write_all(typed),
            Some(Some(passed)) => to.write_all(&passed),
            Some(None) => return InputEnd::Quit,
        };
        // The escape key also ends the wait for output that is stuck.
        if written.is_err() && escape.is_none() {
            return InputEnd::Closed;
        }
    }
}

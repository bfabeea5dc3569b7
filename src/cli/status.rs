//! What a command returns.

use std::error::Error;
use std::io;

use nix::sys::signal::Signal;
use tandem::{ErrorKind, Outcome};
use tandem_spec::status::FAILED;

use crate::stdio;

pub const WRONG_USAGE: u8 = 2;

/// A command's exit status, or the reason for its failure.
pub type CommandResult<T = u8> = Result<T, Box<dyn Error + Send + Sync>>;

/// Says why a command failed, and returns its status. If the reader of its output has left, it
/// ends like any program in a pipeline: silently, with the status of SIGPIPE.
pub fn report_failure(failure: &(dyn Error + 'static)) -> u8 {
    // A socket's error always comes wrapped in what it is about, so a bare one is the output's.
    let io_kind = failure.downcast_ref().map(io::Error::kind);
    let kind = failure.downcast_ref().map(tandem::Error::kind);
    if io_kind == Some(io::ErrorKind::BrokenPipe) || kind == Some(ErrorKind::OutputClosed) {
        return Outcome::Signalled(Signal::SIGPIPE as i32).exit_status();
    }
    stdio::say(&failure.to_string());
    FAILED
}

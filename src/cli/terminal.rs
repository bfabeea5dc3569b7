//! Raw mode for the terminal on standard input, and the key that quits.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::termios::{self, SetArg, Termios};
use nix::unistd::{getpgrp, tcgetpgrp};

/// Ctrl-A, as in QEMU and screen.
const ESCAPE: u8 = 0x01;

struct State {
    wants_raw: bool,
    /// The settings to go back to, while the terminal is raw.
    saved: Option<Termios>,
}

static STATE: Mutex<State> = Mutex::new(State { wants_raw: false, saved: None });

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the terminal raw until it is dropped.
pub struct RawMode(());

impl RawMode {
    /// Enters raw mode. Returns `None` if standard input is not a terminal.
    pub fn enter() -> Option<Self> {
        if !io::stdin().is_terminal() {
            return None;
        }
        state().wants_raw = true;
        resume();
        Some(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        state().wants_raw = false;
        restore();
    }
}

/// Whether another job has the terminal.
pub fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Makes the terminal raw, if that is wanted and the terminal is ours.
pub fn resume() {
    let mut state = state();
    if !state.wants_raw || is_in_background() {
        return;
    }
    let Some(saved) = state.saved.clone().or_else(|| termios::tcgetattr(io::stdin()).ok()) else {
        return;
    };
    let mut raw = saved.clone();
    termios::cfmakeraw(&mut raw);
    // Keep output processing, because small guests end their lines with a bare newline.
    raw.output_flags = saved.output_flags;
    if termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).is_ok() {
        state.saved = Some(saved);
    }
}

/// Puts the terminal back as it was. Does not wait for output that nobody reads.
pub fn restore() {
    if let Some(saved) = state().saved.take() {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &saved);
    }
}

/// Detects Ctrl-A x in the typed input. Ctrl-A twice sends one Ctrl-A to the guest.
#[derive(Default)]
pub struct EscapeKey {
    pressed: bool,
}

impl EscapeKey {
    /// The bytes for the guest, or `None` to quit.
    pub fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::new();
        for &byte in typed {
            match (std::mem::take(&mut self.pressed), byte) {
                (false, ESCAPE) => self.pressed = true,
                (true, b'x' | b'X') => return None,
                (true, ESCAPE) | (false, _) => passed.push(byte),
                (true, _) => passed.extend([ESCAPE, byte]),
            }
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_escape_key_and_x_quit_even_across_reads() {
        let mut key = EscapeKey::default();
        assert_eq!(key.filter(b"x\x01\x01x\x01b\x01").unwrap(), b"x\x01x\x01b");
        assert_eq!(key.filter(b"x"), None);
    }
}

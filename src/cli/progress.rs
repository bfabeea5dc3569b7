//! Shows the long waits before a run, such as a kernel's build, and lets a signal end them.

use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::sys::signal::Signal;
use tandem::{Error, ErrorKind};
use tandem_linux::Progress;
use tandem_os::Context;

use crate::signals::HeldSignals;
use crate::stdio;

/// Where no bar can be drawn, a line is printed after each of this many parts.
const PARTS: u64 = 10;

/// It starts no thread that lasts, so the sandbox can be entered afterwards.
pub struct Waiting {
    signals: HeldSignals,
    signal: Cell<Option<Signal>>,
    step: RefCell<String>,
    bar: RefCell<Option<ProgressBar>>,
}

impl Waiting {
    pub fn begin() -> Result<Self, Error> {
        let signals = HeldSignals::hold().context("watch for signals")?;
        Ok(Self {
            signals,
            signal: Cell::new(None),
            step: RefCell::default(),
            bar: RefCell::default(),
        })
    }

    /// The signal that has cancelled the wait, if one has.
    pub fn signal(&self) -> Option<Signal> {
        self.signal.get()
    }

    fn new_bar(&self) -> ProgressBar {
        let style = ProgressStyle::with_template("tandem: [{wide_bar}] {percent:>2}%, {msg}");
        let style = style.expect("the template is fixed").progress_chars("=> ");
        ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr_with_hz(4)).with_style(style)
    }
}

impl Progress for Waiting {
    fn step(&self, what: &str) {
        // Dropping a bar clears it.
        self.bar.take();
        stdio::say_on_this_thread(what);
        self.step.replace(what.into());
    }

    fn compiled(&self, done: u64, total: u64) {
        let mut bar = self.bar.borrow_mut();
        let bar = bar.get_or_insert_with(|| self.new_bar());
        // The total is a guess, and a user's settings add to it.
        let total = total.max(done + done / 50 + 1);
        let is_new_part = done * PARTS / total > bar.position() * PARTS / total;
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        // The first files tell little of the pace.
        if done >= total / 20 && done > 0 {
            let left = bar.elapsed().mul_f64((total - done) as f64 / done as f64);
            bar.set_message(format!("about {} left", HumanDuration(left)));
        }
        if is_new_part && !io::stderr().is_terminal() {
            stdio::say_on_this_thread(&format!(
                "{}: {}%, {}",
                self.step.borrow(),
                100 * done / total,
                bar.message()
            ));
        }
    }

    fn check_cancelled(&self) -> Result<(), Error> {
        self.signal.set(self.signal.get().or_else(|| self.signals.take()));
        match self.signal.get() {
            Some(signal) => Err(Error::new(
                ErrorKind::Stopped,
                tandem::Outcome::Signalled(signal as i32).to_string(),
            )),
            None => Ok(()),
        }
    }
}

/// Runs `work`. If a signal cancels it, says so and returns the status for that.
pub fn cancellable(
    work: impl FnOnce(&Waiting) -> crate::status::CommandResult,
) -> crate::status::CommandResult {
    let waiting = Waiting::begin()?;
    let result = work(&waiting);
    waiting.bar.take();
    match (result, waiting.signal()) {
        (Err(error), Some(signal)) => {
            stdio::say(&error.to_string());
            Ok(tandem::Outcome::Signalled(signal as i32).exit_status())
        }
        (result, _) => result,
    }
}

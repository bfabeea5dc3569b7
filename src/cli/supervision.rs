//! What running one guest and running a pair share: limits, signals, and the wait for output.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use clap::Args;
use tandem::{Builder, Outcome, ProcessSandbox, StopToken, Trace, Vm};

use crate::sandbox::SandboxOptions;
use crate::status::{CommandResult, Verdict};
use crate::{report_file, signals, stdio, values};

/// How long a run that was cut short still waits for its output's reader.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// Enough for an oops and the panic after it.
const CONSOLE_LINES: usize = 300;

#[derive(Args)]
pub struct RunOptions {
    /// A link's shared memory, a power of two from 4K [default: 2M, or the peer's]
    #[arg(long, value_name = "SIZE", value_parser = values::byte_size)]
    pub shm: Option<u64>,
    /// End the run with status 124 after this time, such as 30, 500ms or 2m
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// With --exec: end with status 123 if a guest cannot take commands after this time
    #[arg(long, value_name = "TIME", value_parser = values::duration, default_value = "60s")]
    pub boot_timeout: Duration,
    /// With --exec: show the console on standard error, not only after a crash
    #[arg(long, short)]
    pub verbose: bool,
    /// Write mailbox events to FILE for Perfetto; two ends may name the same file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

enum News {
    Verdict(Option<usize>, Verdict),
    HelperDone,
}

/// A helper thread's line to the main one.
#[derive(Clone)]
pub struct Reporter {
    news: Sender<News>,
    stop: StopToken,
}

impl Reporter {
    /// Ends the whole run. The reason goes first, so that it is there when the guests have stopped.
    pub fn interrupt(&self, why: Verdict) {
        let _ = self.news.send(News::Verdict(None, why));
        self.stop.stop();
    }

    /// Says how guest number `guest` has done.
    pub fn report(&self, guest: usize, verdict: Verdict) {
        let _ = self.news.send(News::Verdict(Some(guest), verdict));
    }
}

pub struct Supervisor {
    reporter: Reporter,
    news: Receiver<News>,
    helpers: usize,
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    trace: Option<Trace>,
}

impl Supervisor {
    /// Enters `sandbox`. Call before any thread exists.
    pub fn new<'a>(
        options: &RunOptions,
        inputs: impl Iterator<Item = &'a PathBuf>,
        sandbox: ProcessSandbox,
    ) -> CommandResult<Self> {
        options.sandbox.enter(options.trace.iter().fold(sandbox, ProcessSandbox::output))?;
        let (sender, news) = mpsc::channel();
        let reporter = Reporter { news: sender, stop: StopToken::new()? };
        let on_signal = reporter.clone();
        signals::watch(move |signal| on_signal.interrupt(Verdict::signalled(signal)))?;
        options
            .trace
            .as_ref()
            .map(|path| report_file::check_not_an_input(path, inputs))
            .transpose()?;
        let trace = options.trace.as_ref().map(Trace::create).transpose()?;
        let deadline = options.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self { reporter, news, helpers: 0, timeout: options.timeout, deadline, trace })
    }

    pub fn reporter(&self) -> Reporter {
        self.reporter.clone()
    }

    /// Puts a guest under the timeout, the signals and the trace.
    pub fn adopt(&self, guest: Builder) -> Builder {
        let guest =
            self.timeout.into_iter().fold(guest.stop_token(&self.reporter.stop), Builder::timeout);
        self.trace.iter().fold(guest, Builder::trace)
    }

    /// The verdict on a start that failed, which a signal may have caused.
    pub fn start_failed(&self, error: tandem::Error) -> Verdict {
        if let Ok(News::Verdict(_, why)) = self.news.try_recv() { why } else { error.into() }
    }

    /// Starts a thread that [`Self::next_verdict`] waits for.
    pub fn helper(
        &mut self,
        name: &str,
        work: impl FnOnce(&Reporter) + Send + 'static,
    ) -> io::Result<()> {
        let reporter = self.reporter();
        stdio::spawn(name, move || {
            work(&reporter);
            let _ = reporter.news.send(News::HelperDone);
        })?;
        self.helpers += 1;
        Ok(())
    }

    /// The next verdict, on one guest or on the run; `None` once every helper is done. A helper can
    /// be stuck on its output, so past the timeout, and after an interruption, the wait is short.
    pub fn next_verdict(&mut self) -> Option<(Option<usize>, Verdict)> {
        while self.helpers > 0 {
            let left = |at: Instant| at.saturating_duration_since(Instant::now()) + LAST_WORDS;
            match self.news.recv_timeout(self.deadline.map_or(Duration::MAX, left)) {
                Ok(News::HelperDone) => self.helpers -= 1,
                Ok(News::Verdict(guest, verdict)) => {
                    self.deadline = guest.map_or(Some(Instant::now()), |_| self.deadline);
                    return Some((guest, verdict));
                }
                Err(_) => {
                    self.helpers = 0;
                    return Some((None, Outcome::TimedOut.into()));
                }
            }
        }
        None
    }

    /// Stops the guests, waits until they have left their links, and completes the trace.
    pub fn finish<'a>(
        &self,
        guests: impl IntoIterator<Item = &'a Arc<Vm>>,
    ) -> Result<(), tandem::Error> {
        self.reporter.stop.stop();
        guests.into_iter().for_each(|guest| _ = guest.wait());
        self.trace.iter().try_for_each(Trace::finish)
    }
}

/// The end of a console that was kept out of the way, each line after `prefix`.
pub fn console_tail(vm: &Vm, prefix: &str) -> String {
    vm.console().last_lines(CONSOLE_LINES).iter().map(|line| format!("{prefix}{line}\n")).collect()
}

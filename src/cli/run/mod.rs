//! `tandem --kernel …`: one guest, with its console on the standard streams.

mod result_file;

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use clap::Args;
use nix::sys::signal::Signal;
use tandem::{Outcome, Stats, StopToken, Vm};

use crate::guest_options::GuestOptions;
use crate::status::{self, CommandResult, Verdict};
use crate::stdio::{self, InputEnd, Raw};
use crate::terminal::{EscapeKey, RawMode};
use crate::{signals, values};
use result_file::ResultFile;

/// How long a run that was cut short still waits for its output's reader.
const LAST_WORDS: Duration = Duration::from_millis(500);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    guest: GuestOptions,
    /// End the run with status 124 after this time, such as 30, 500ms or 2m
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Write the outcome and the run's counters to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
}

/// What the helper threads tell the main one.
enum News {
    /// All that the guest printed is out.
    OutputDone,
    /// The guest has been told to stop, for this reason.
    Interrupted(Verdict),
}

#[derive(Clone)]
struct Interrupter {
    news: Sender<News>,
    stop: StopToken,
}

impl Interrupter {
    /// The reason goes first, so that it is there when the guest has stopped.
    fn interrupt(&self, why: Verdict) {
        let _ = self.news.send(News::Interrupted(why));
        self.stop.stop();
    }
}

pub fn main(options: Options) -> CommandResult {
    let started = Instant::now();
    let result_file = options.result.as_ref();
    let result_file =
        result_file.map(|path| ResultFile::create(path, options.guest.inputs())).transpose()?;
    let (verdict, stats) =
        run(&options, started).unwrap_or_else(|e| (Verdict::failed(e), Stats::default()));
    if verdict.status != status::SUCCESS {
        stdio::say(&verdict.message);
    }
    if let Some(file) = result_file {
        file.write(&verdict, &stats, started.elapsed())?;
    }
    Ok(verdict.status)
}

fn run(options: &Options, started: Instant) -> CommandResult<(Verdict, Stats)> {
    let (sender, news) = mpsc::channel();
    let interrupter = Interrupter { news: sender, stop: StopToken::new()? };
    let on_signal = interrupter.clone();
    signals::watch(move |signal| on_signal.interrupt(Verdict::signalled(signal)))?;

    let builder = options.guest.builder().lossless_console(true).stop_token(&interrupter.stop);
    let vm = match options.timeout.into_iter().fold(builder, tandem::Builder::timeout).start() {
        Ok(vm) => vm,
        Err(error) => {
            let Ok(News::Interrupted(why)) = news.try_recv() else {
                return Ok((error.into(), Stats::default()));
            };
            return Ok((why, Stats::default()));
        }
    };
    let raw_mode = RawMode::enter();
    if raw_mode.is_some() {
        stdio::say("Ctrl-A x quits");
    }
    connect_console(&vm, &interrupter, raw_mode.is_some())?;
    let outcome = vm.wait();
    let deadline = options.timeout.and_then(|timeout| started.checked_add(timeout));
    Ok((await_output(outcome, &news, deadline), vm.stats()))
}

fn connect_console(vm: &Vm, interrupter: &Interrupter, has_keyboard: bool) -> io::Result<()> {
    let (console, on_output) = (vm.console(), interrupter.clone());
    stdio::spawn("stdout", move || {
        match stdio::copy_console(console, Raw(io::stdout())) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                on_output.interrupt(Verdict::signalled(Signal::SIGPIPE));
            }
            Err(error) => on_output
                .interrupt(Verdict::failed(format!("cannot write the console's output: {error}"))),
        }
        let _ = on_output.news.send(News::OutputDone);
    })?;
    let (console, on_input) = (vm.console(), interrupter.clone());
    stdio::spawn("stdin", move || {
        if stdio::copy_input(console, has_keyboard.then(EscapeKey::default)) == InputEnd::Quit {
            on_input.interrupt(Verdict::quit());
        }
    })
}

/// Waits for the last output to be read. A run whose output is cut short is not a success.
fn await_output(outcome: Outcome, news: &Receiver<News>, mut deadline: Option<Instant>) -> Verdict {
    let mut verdict = Verdict::from(outcome.clone());
    let mut is_final = outcome != Outcome::Stopped && verdict.status != status::SUCCESS;
    loop {
        let left = |at: Instant| at.saturating_duration_since(Instant::now()).max(LAST_WORDS);
        match news.recv_timeout(deadline.map_or(Duration::MAX, left)) {
            Ok(News::OutputDone) => return verdict,
            Ok(News::Interrupted(why)) => {
                if !std::mem::replace(&mut is_final, true) {
                    verdict = why;
                }
                deadline = Some(Instant::now());
            }
            Err(_) if is_final => return verdict,
            Err(_) => return Outcome::TimedOut.into(),
        }
    }
}

//! What `tandem --kernel`, `tandem pair` and `tandem run` share: each runs one system in the
//! sandbox, on the standard streams, and reports its verdict.

// A module imports only from those that are listed after it.
mod control;
mod junit;
mod relocation;
mod repeat;
mod replay;
mod result;
mod stale;
mod trace_output;

mod evidence;
mod output;

mod logs;
mod prefix;
mod report_file;

mod destination;

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use control::ControlSocket;
use logs::Logs;
pub use output::Layout;
use report_file::{ProtectedFiles, ReportFile};
pub use stale::discard_stale_reports;
use tandem::{
    Error, ErrorKind, Outcome, ProcessSandbox, Series, StopToken, System, SystemBuilder, Verdict,
};
use tandem_os::Context;
use tandem_spec::{SystemSpec, values};
use trace_output::TraceOutput;

use crate::emulation::{EmulationOptions, Move};
use crate::progress::Waiting;
use crate::sandbox::SandboxOptions;
use crate::status::CommandResult;
use crate::stdio::{self, InputEnd};
use crate::terminal::{EscapeKey, RawMode};
use crate::{sandbox, signals};

/// What the line begins with in which `--low-latency` tells its choice.
pub const TUNING_CHOICE: &str = "low latency: ";

/// Unmapping the code that only start-up needs saves memory, but is not worth its cost in a short run.
const UNMAP_START_UP_CODE_AFTER: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct SessionOptions {
    /// End the run with status 124 after this time, such as 30, 500ms or 2m
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Write the outcome and the run's counters to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    /// Write a JUnit XML report with a test case for each guest and process
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write each guest's console, and each process's output, to NAME.log in DIR
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Write what happens on the links to FILE, for `tandem trace` and Perfetto; two ends may name the same file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Take requests from `tandem ctl` at SOCKET
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    /// Run the test N times, each from the state in which the system was first ready, and stop at the first failure
    #[arg(long, value_name = "N", value_parser = repeat::runs, conflicts_with = "control")]
    repeat: Option<u64>,
    /// Keep the ready system in DIR, and start from there in place of booting
    #[arg(long, value_name = "DIR")]
    boot_cache: Option<PathBuf>,
    /// The most that the boot cache holds [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_size, requires = "boot_cache")]
    boot_cache_limit: Option<u64>,
    /// After a failure, do not run again in search of the fewest faults that cause it
    #[arg(long)]
    no_shrink: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    emulation: EmulationOptions,
}

enum Ran {
    Here(Verdict, Box<Series>),
    /// In the emulated host, where it has written its own reports.
    There(u8),
}

impl SessionOptions {
    /// Runs `spec`, which came from `file` if there is one. An error in its place is reported as a
    /// run that failed, so that no older report stays behind.
    pub fn run(
        mut self,
        spec: Result<SystemSpec, Error>,
        layout: Layout,
        file: Option<&Path>,
    ) -> CommandResult {
        let started = Instant::now();
        let (mut spec, mistake) = match spec {
            Ok(spec) => (SystemSpec { timeout: self.timeout.or(spec.timeout), ..spec }, None),
            Err(error) => (SystemSpec::default(), Some(error)),
        };
        self.translate_paths(&mut spec);
        let protected = ProtectedFiles::of(&spec, file);
        // The logs come first, since the reports may lie in their folder.
        let logs = Logs::create(self.log_dir.as_deref(), &spec, &protected);
        let [result, junit, trace] = [&self.result, &self.junit, &self.trace]
            .map(|path| path.as_deref().filter(|it| !protected.might_include(it)));
        // One bad path must not leave an older report at another, so all are tried.
        let [result_file, junit_file] = [result, junit]
            .map(|path| path.map(|it| ReportFile::create(it, &protected)).transpose());
        let moving = self.decide_move(&mut spec);
        // The peer in the emulated host may be writing the trace, and its lock cannot be seen from here.
        let (trace, trace_if_unmoved) =
            if matches!(moving, Ok(Some(_))) { (None, trace) } else { (trace, None) };
        let open_trace =
            |path: Option<&Path>| path.map(|it| TraceOutput::create(it, &protected)).transpose();
        let trace = open_trace(trace);
        let mistake = mistake.or(result_file.as_ref().and(junit_file.as_ref()).err().cloned());

        let token = StopToken::new()?;
        let ran = mistake.map_or(logs, Err).and_then(|logs| {
            let trace = trace?;
            match self.prepare(&mut spec, layout, file, moving?, &token)? {
                Some(status) => Ok(Ran::There(status)),
                None => self.supervise(&spec, layout, logs, trace, &token),
            }
        });
        let (mut verdict, series) = match ran {
            Ok(Ran::Here(verdict, series)) => (verdict, Some(series)),
            Ok(Ran::There(status)) => return Ok(status),
            Err(error) => {
                drop(open_trace(trace_if_unmoved));
                (not_started(&spec, error, &token), None)
            }
        };
        if let Err(violation) = sandbox::check() {
            verdict.overrule(Outcome::Failed(violation));
        }
        verdict.elapsed = started.elapsed();
        let system = series.as_ref().and_then(|series| series.system());
        evidence::explain(&verdict, system.as_deref(), &spec, layout);
        let may_shrink = !self.no_shrink && self.control.is_none();
        let result_report = |replay: Option<&str>| result::report(&verdict, replay, layout);
        let junit_report = || junit::report(&verdict, system.as_deref(), &spec, layout);
        // The search for the fewest faults can be long, and SIGKILL during it must not lose the verdict.
        let write_drafts = |replay: &str| {
            if let (Ok(Some(file)), Ok(report)) = (&result_file, result_report(Some(replay))) {
                file.write_draft(&report);
            }
            if let (Ok(Some(file)), Ok(report)) = (&junit_file, junit_report()) {
                file.write_draft(&report);
            }
        };
        let replay = series.and_then(|it| {
            replay::explain(&verdict, &it, &spec, self.repeat.is_some(), may_shrink, write_drafts)
        });
        let mut written = Ok(());
        if let Ok(Some(file)) = result_file {
            written = file.finish(Cursor::new(result_report(replay.as_deref())?), &token);
        }
        if let Ok(Some(file)) = junit_file {
            written = written.and(file.finish(Cursor::new(junit_report()?), &token));
        }
        written?;
        Ok(verdict.exit_status())
    }

    /// Builds what the guests lack. If the run must move, runs it there and returns its status.
    fn prepare(
        &self,
        spec: &mut SystemSpec,
        layout: Layout,
        file: Option<&Path>,
        moving: Option<Move>,
        token: &StopToken,
    ) -> Result<Option<u8>, Error> {
        let (builder, waiting) = (SystemBuilder::from_spec(spec.clone()), Waiting::begin()?);
        let prepare = || {
            let Some(mut moving) = moving else {
                // A kernel that could not run here is not worth the wait for its build.
                let mut own_linux = spec.guests.iter().filter(|(_, guest)| guest.kernel.is_none());
                if let Some(why) =
                    own_linux.find_map(|(_, guest)| tandem_machine::missing_kvm(guest))
                {
                    return Err(Error::new(ErrorKind::Kvm, why)
                        .followed_by("; without --no-emulate, it runs in an emulated host"));
                }
                *spec = builder.complete(&waiting)?.into_spec();
                return Ok(None);
            };
            self.forward_streams(&mut moving, spec, layout, file)?;
            drop(builder.complete(&waiting)?);
            moving.announce();
            moving.run(&waiting)?.map(Some).map_err(|outcome| {
                token.stop_with(outcome);
                Error::new(ErrorKind::Stopped, "stopped")
            })
        };
        let prepared = prepare();
        waiting
            .signal()
            .into_iter()
            .for_each(|signal| token.stop_with(Outcome::Signalled(signal as i32)));
        prepared
    }

    fn supervise(
        &self,
        spec: &SystemSpec,
        layout: Layout,
        logs: Logs,
        trace: Option<TraceOutput>,
        token: &StopToken,
    ) -> Result<Ran, Error> {
        let mut to_boot = spec.clone();
        if [&self.log_dir, &self.trace, &self.control].iter().all(|reader| reader.is_none()) {
            layout.use_quiet_boot(&mut to_boot);
        }
        let builder = SystemBuilder::from_spec(to_boot).stop_token(token).on_notice(stdio::say);
        let builder = builder.on_finding(move |name, finding| layout.show_finding(name, finding));
        let builder = self.boot_cache.iter().fold(builder, SystemBuilder::boot_cache);
        let builder =
            self.boot_cache_limit.into_iter().fold(builder, SystemBuilder::boot_cache_limit);
        // There must be no thread until the helper is forked and the sandbox is entered.
        let mut prepared = builder.output(layout.router(spec, logs)).prepare_for_sandbox()?;
        let sandbox = self
            .control
            .iter()
            .fold(ProcessSandbox::default().system(&prepared), ProcessSandbox::socket);
        self.sandbox.enter(sandbox)?;
        let on_signal = token.clone();
        signals::watch(move |signal| on_signal.stop_with(Outcome::Signalled(signal as i32)))
            .context("watch for signals")?;

        let trace = trace.map(TraceOutput::start).transpose()?;
        trace.iter().for_each(|running| prepared.trace(&running.trace));
        let mut series = Series::new(prepared);
        let mut verdict = match self.repeat {
            Some(runs) => repeat::run(&mut series, runs)?,
            None => self.run_once(&mut series, spec, layout, token)?,
        };
        match trace.map_or(Ok(()), |trace| trace.finish(token)) {
            Err(error) if verdict.passed() => verdict.overrule(Outcome::Failed(error)),
            Err(error) => stdio::say(&error.to_string()),
            Ok(()) => {}
        }
        Ok(Ran::Here(verdict, series.into()))
    }

    fn run_once(
        &self,
        series: &mut Series,
        spec: &SystemSpec,
        layout: Layout,
        token: &StopToken,
    ) -> Result<Verdict, Error> {
        let control = self.control.as_deref().map(ControlSocket::bind).transpose()?;
        let system = series.start()?;
        for ((name, guest), (_, spec)) in system.guests().zip(&spec.guests) {
            if spec.tuning.low_latency {
                let about = if layout == Layout::OneGuest {
                    String::new()
                } else {
                    format!("guest {name}: ")
                };
                stdio::say(&format!("{about}{TUNING_CHOICE}{}", guest.tuning()));
            }
        }
        let _control =
            control.map(|socket| socket.serve(system.clone(), token.clone())).transpose()?;
        let _raw_mode =
            if layout.is_interactive(spec) { connect_input(&system, token)? } else { None };

        // Unmapped code that runs again takes a page fault, which --low-latency and --prefault are
        // meant to prevent.
        let mut tunings = spec.guests.iter().map(|(_, guest)| &guest.tuning);
        let avoids_faults = tunings.any(|it| it.low_latency || it.prefault == Some(true));
        if !avoids_faults && system.outlasts(UNMAP_START_UP_CODE_AFTER) {
            tandem_machine::unmap_idle_code();
        }
        Ok(system.wait())
    }
}

fn not_started(spec: &SystemSpec, error: Error, token: &StopToken) -> Verdict {
    match token.reason().filter(|_| error.kind() == ErrorKind::Stopped) {
        Some(reason) => Verdict::not_started(spec, reason.clone(), reason.to_string()),
        None => Verdict::not_started(spec, error.clone().into(), error.to_string()),
    }
}

/// Types standard input at the first guest's console.
fn connect_input(system: &System, token: &StopToken) -> Result<Option<RawMode>, Error> {
    let Some((_, guest)) = system.guests().next() else { return Ok(None) };
    let (console, token, raw_mode) = (guest.console(), token.clone(), RawMode::enter());
    let escape = raw_mode.as_ref().map(|_| EscapeKey::default());
    if escape.is_some() {
        stdio::say("Ctrl-A x quits");
    }
    let typist = stdio::spawn("stdin", move || {
        if stdio::copy_input(console, escape) == InputEnd::Quit {
            token.stop_with(Outcome::Quit);
        }
    });
    typist.context("start a thread")?;
    Ok(raw_mode)
}

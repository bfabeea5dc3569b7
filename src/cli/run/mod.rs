//! `tandem --kernel …`: one guest, with its console or a command's output on the standard streams.

mod control;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use clap::{ArgGroup, Args};
use serde::Serialize;
use tandem::{Builder, Outcome, ProcessSandbox, Stats, Tuning, Vm};

use crate::exec;
use crate::guest_options::GuestOptions;
use crate::report_file::ReportFile;
use crate::status::{self, CommandResult, Verdict};
use crate::stdio::{self, InputEnd, Raw};
use crate::supervision::{RunOptions, Supervisor, console_tail};
use crate::terminal::{EscapeKey, RawMode};
use crate::tuning::TuningOptions;
use crate::values::{IvshmemSpec, LinkSpec};
use control::ControlSocket;

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new("links").multiple(true))]
#[command(mut_arg("kernel", |kernel| kernel.required(true)))]
pub struct Options {
    #[command(flatten)]
    guest: GuestOptions,
    /// Add a mailbox, linked to the other guest that names SOCKET; may be repeated
    #[arg(long, value_name = "SOCKET[,mode=M][,shm=SIZE][,side=0|1]", value_parser = LinkSpec::parse, group = "links")]
    mbox_peer: Vec<LinkSpec>,
    /// Add an ivshmem-doorbell device, a client of the server at SOCKET; may be repeated
    #[arg(long, value_name = "SOCKET[,vectors=N][,mode=M]", value_parser = IvshmemSpec::parse, group = "links")]
    ivshmem: Vec<IvshmemSpec>,
    /// Start the guest only when every link has a peer
    #[arg(long, requires = "links")]
    wait_peer: bool,
    #[command(flatten)]
    run: RunOptions,
    /// Write the outcome and the run's counters to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    /// Take requests from `tandem ctl` at SOCKET
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    #[command(flatten)]
    tuning: TuningOptions,
}

/// The `--result` file. Fields may be added under the same version.
#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    outcome: &'a str,
    exit_status: u8,
    message: &'a str,
    elapsed_ms: u128,
    #[serde(flatten)]
    stats: &'a Stats,
    /// Null if the guest did not start.
    tuning: Option<&'a Tuning>,
}

pub fn main(options: &Options) -> CommandResult {
    let started = Instant::now();
    let result_file =
        options.result.as_ref().map(|path| ReportFile::create(path, options.guest.inputs()));
    let result_file = result_file.transpose()?;
    let (verdict, vm) = run(options).unwrap_or_else(|error| (Verdict::failed(error), None));
    let verdict = crate::sandbox::check().map_or_else(Verdict::failed, |()| verdict);
    if verdict.needs_words() {
        stdio::say(&verdict.message);
    }
    if let Some(mut file) = result_file {
        let Verdict { name: outcome, status: exit_status, ref message } = verdict;
        let elapsed_ms = started.elapsed().as_millis();
        let (stats, tuning) =
            (&vm.as_deref().map(Vm::stats).unwrap_or_default(), vm.as_deref().map(Vm::tuning));
        let report =
            Report { version: 1, outcome, exit_status, message, elapsed_ms, stats, tuning };
        file.write((serde_json::to_string_pretty(&report)? + "\n").as_bytes())?;
    }
    Ok(verdict.status)
}

fn run(options: &Options) -> CommandResult<(Verdict, Option<Arc<Vm>>)> {
    let links = options
        .mbox_peer
        .iter()
        .map(|it| it.link(options.guest.mode.unwrap_or_default(), options.run.shm));
    let builder =
        links.fold(options.guest.builder(), Builder::link).wait_for_peers(options.wait_peer);
    let devices =
        options.ivshmem.iter().map(|it| it.device(options.guest.mode.unwrap_or_default()));
    let builder = options.tuning.apply(devices.fold(builder, Builder::ivshmem));
    let sandbox = options
        .control
        .iter()
        .fold(ProcessSandbox::default().guest(&builder), ProcessSandbox::socket);
    let mut supervisor = Supervisor::new(&options.run, options.guest.inputs(), sandbox)?;
    let control = options.control.as_deref().map(ControlSocket::bind).transpose()?;
    let shows_console = options.guest.exec.is_none() || options.run.verbose;
    let vm = match supervisor.adopt(builder.lossless_console(shows_console)).start() {
        Ok(vm) => Arc::new(vm),
        Err(error) => return Ok((supervisor.start_failed(error), None)),
    };
    options.tuning.announce(&vm, "");
    let _control =
        control.map(|socket| socket.serve(vm.clone(), supervisor.reporter())).transpose()?;
    let raw_mode = match &options.guest.exec {
        Some(command) => {
            start_command(&vm, command.clone(), &options.run, &mut supervisor).map(|()| None)?
        }
        None => connect_console(&vm, &mut supervisor)?,
    };

    let verdicts = std::iter::from_fn(|| supervisor.next_verdict()).map(|(_, verdict)| verdict);
    // The first word stands, but a run whose output was cut short is no success.
    let verdict =
        verdicts.reduce(|first, later| if first.status == status::SUCCESS { later } else { first });
    let mut verdict = verdict.unwrap_or_else(|| Outcome::Stopped.into());
    match supervisor.finish([&vm]) {
        Err(error) if verdict.status == status::SUCCESS => verdict = error.into(),
        Err(error) => stdio::say(&error.to_string()),
        Ok(()) => {}
    }
    drop(raw_mode);
    if !shows_console && verdict.shows_console() {
        stdio::write_errors(console_tail(&vm, ""));
    }
    Ok((verdict, Some(vm)))
}

fn start_command(
    vm: &Arc<Vm>,
    command: OsString,
    options: &RunOptions,
    supervisor: &mut Supervisor,
) -> io::Result<()> {
    if options.verbose {
        let console = vm.console();
        supervisor
            .helper("console", move |it| stdio::pass_console(console, Raw(io::stderr()), it))?;
    }
    let (vm, boot_timeout) = (vm.clone(), options.boot_timeout);
    supervisor.helper("exec", move |reporter| {
        let execute = |()| exec::execute(&vm, &command, Raw(io::stdout()), Raw(io::stderr()));
        reporter
            .report(0, exec::await_boot(&vm, boot_timeout).map_or_else(|verdict| verdict, execute));
        vm.stop();
    })
}

fn connect_console(vm: &Arc<Vm>, supervisor: &mut Supervisor) -> io::Result<Option<RawMode>> {
    let raw_mode = RawMode::enter();
    let escape = raw_mode.as_ref().map(|_| EscapeKey::default());
    if escape.is_some() {
        stdio::say("Ctrl-A x quits");
    }
    let (console, reporter) = (vm.console(), supervisor.reporter());
    stdio::spawn("stdin", move || {
        if stdio::copy_input(console, escape) == InputEnd::Quit {
            reporter.interrupt(Verdict::quit());
        }
    })?;
    let (console, vm) = (vm.console(), vm.clone());
    supervisor.helper("stdout", move |it| stdio::pass_console(console, Raw(io::stdout()), it))?;
    supervisor.helper("wait", move |reporter| reporter.report(0, vm.wait().into()))?;
    Ok(raw_mode)
}

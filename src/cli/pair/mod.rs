//! `tandem pair`: two linked guests in one process, and one verdict.

mod junit;
mod lines;
mod options;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use tandem::{Builder, Pair, PairBuilder, ProcessSandbox, Vm};

use crate::exec;
use crate::guest_options::GuestOptions;
use crate::report_file::{ReportFile, cannot_write};
use crate::status::{self, CommandResult, Verdict};
use crate::stdio::{self, Raw};
use crate::supervision::{Supervisor, console_tail};
use junit::Case;
use lines::{Kept, Prefixed};
pub use options::Options;

const NAMES: [&str; 2] = ["a", "b"];

pub fn main(options: &Options) -> CommandResult {
    let (started, guests) = (Instant::now(), options.guests());
    let inputs = guests.iter().flat_map(GuestOptions::inputs);
    let junit = options.junit.as_ref().map(|path| ReportFile::create(path, inputs)).transpose()?;
    let mut cases = NAMES.map(|name| Case { name, ..Case::default() });
    let failure = run(options, &guests, &mut cases)
        .unwrap_or_else(|error| Some((None, Verdict::failed(error))));
    let failure =
        crate::sandbox::check().map_or_else(|why| Some((None, Verdict::failed(why))), |()| failure);

    if let Some((guest, verdict)) = &failure {
        stdio::say(&guest.map_or(verdict.message.clone(), |it| {
            format!("guest {}: {}", NAMES[it], verdict.message)
        }));
        // What ended the whole run counts against each guest that had not passed.
        let unfinished = cases.iter_mut().filter(|case| guest.is_none() && case.verdict.is_none());
        unfinished.for_each(|case| case.verdict = Some(verdict.clone()));
    }
    if let Some(mut file) = junit {
        file.write(junit::report(&cases, started.elapsed()).as_bytes())?;
    }
    Ok(failure.map_or(status::SUCCESS, |(_, verdict)| verdict.status))
}

/// The first thing that went wrong, and the guest that it is about, if it is about one.
type Failure = Option<(Option<usize>, Verdict)>;

fn run(
    options: &Options,
    guests: &[GuestOptions; 2],
    cases: &mut [Case; 2],
) -> CommandResult<Failure> {
    let inputs = guests.iter().flat_map(GuestOptions::inputs);
    let logs = create_logs(options, inputs.clone())?;
    let builders = [0, 1].map(|side| options.tuning.half(side).apply(guests[side].builder()));
    let sandbox = builders.iter().fold(ProcessSandbox::default(), ProcessSandbox::guest);
    let mut supervisor = Supervisor::new(&options.run, inputs, sandbox)?;
    let vms = match start(options, guests, builders.map(|guest| supervisor.adopt(guest))) {
        Ok(vms) => vms,
        Err(error) => return Ok(Some((None, supervisor.start_failed(error)))),
    };

    let has_command = guests.each_ref().map(|guest| guest.exec.is_some());
    let hides_consoles = has_command != [false; 2] && !options.run.verbose;
    let texts: [[Kept; 2]; 2] = Default::default();
    let ((a_booting, a_booted), (b_booting, b_booted)) = (mpsc::channel(), mpsc::channel());
    let boots = [(a_booting, b_booted), (b_booting, a_booted)];
    for (side, (log, (booting, partner))) in logs.into_iter().zip(boots).enumerate() {
        let (to, kept): (Box<dyn Write + Send>, _) = match has_command {
            [false, false] => (Box::new(Raw(io::stdout())), texts[side][0].clone()),
            _ if hides_consoles => (Box::new(io::sink()), Kept::default()),
            _ => (Box::new(Raw(io::stderr())), Kept::default()),
        };
        let (console, to) =
            (vms[side].console(), Logged(log, Prefixed::new(NAMES[side], to, kept)));
        supervisor.helper("console", move |reporter| stdio::pass_console(console, to, reporter))?;

        let (vm, boot_timeout, outputs) =
            (vms[side].clone(), options.run.boot_timeout, texts[side].clone());
        let job = guests[side].exec.clone().map(|command| Job {
            command,
            boot_timeout,
            booting,
            partner,
            outputs,
        });
        supervisor.helper(NAMES[side], move |reporter| {
            if let Some(Ok(verdict) | Err(verdict)) = job.map(|job| job.run(&vm, NAMES[side])) {
                reporter.report(side, verdict);
            }
            // A guest whose command has passed stays up for its peer, and may still crash.
            reporter.report(side, vm.wait().into());
        })?;
    }

    let failure = referee(&mut supervisor, &vms, has_command, cases);
    let traced = supervisor.finish(&vms);
    for (side, case) in cases.iter_mut().enumerate() {
        [case.stdout, case.stderr] = texts[side].each_ref().map(Kept::text);
        case.console = console_tail(&vms[side], "");
        let is_blamed = |(guest, verdict): &(Option<usize>, Verdict)| {
            guest.is_none_or(|it| it == side) && verdict.shows_console()
        };
        if hides_consoles && failure.as_ref().is_some_and(is_blamed) {
            stdio::write_errors(console_tail(&vms[side], &format!("[{}] ", case.name)));
        }
    }
    Ok(failure.or(traced.err().map(|error| (None, error.into()))))
}

fn create_logs<'a>(
    options: &Options,
    inputs: impl Iterator<Item = &'a PathBuf> + Clone,
) -> Result<[Option<ReportFile>; 2], String> {
    let Some(folder) = &options.log_dir else { return Ok([None, None]) };
    std::fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))?;
    let [a, b] = NAMES
        .map(|name| ReportFile::create(&folder.join(name).with_extension("log"), inputs.clone()));
    Ok([Some(a?), Some(b?)])
}

fn start(
    options: &Options,
    guests: &[GuestOptions; 2],
    builders: [Builder; 2],
) -> Result<[Arc<Vm>; 2], tandem::Error> {
    let [a, b] = builders.map(|guest| guest.lossless_console(true));
    let [mode_a, mode_b] = guests.each_ref().map(|guest| guest.mode.unwrap_or_default());
    let pair = Pair::builder(a, b).modes(mode_a, mode_b);
    let Pair { a, b, .. } =
        options.run.shm.into_iter().fold(pair, PairBuilder::shm_bytes).start()?;
    for (vm, name) in [&a, &b].into_iter().zip(NAMES) {
        options.tuning.announce(vm, &format!("guest {name}: "));
    }
    Ok([a, b].map(Arc::new))
}

/// One guest's command.
struct Job {
    command: OsString,
    boot_timeout: Duration,
    /// Dropped when this guest is ready or has failed; `partner` closes when the other's is.
    booting: Sender<()>,
    partner: Receiver<()>,
    outputs: [Kept; 2],
}

impl Job {
    /// Starts the command when every guest that has one is ready.
    fn run(self, vm: &Vm, name: &str) -> Result<Verdict, Verdict> {
        exec::await_boot(vm, self.boot_timeout)?;
        drop(self.booting);
        let _ = self.partner.recv();
        let [stdout, stderr] = self.outputs;
        let mut stdout = Prefixed::new(name, Raw(io::stdout()), stdout);
        let mut stderr = Prefixed::new(name, Raw(io::stderr()), stderr);
        let verdict = exec::execute(vm, &self.command, &mut stdout, &mut stderr);
        stdout.flush().and(stderr.flush()).map(|()| verdict).map_err(Verdict::unwritten)
    }
}

/// Takes in verdicts until all output is out. Stops the guests at the first failure, or when those
/// with a command have passed; without commands, both must end by themselves.
fn referee(
    supervisor: &mut Supervisor,
    vms: &[Arc<Vm>; 2],
    has_command: [bool; 2],
    cases: &mut [Case; 2],
) -> Failure {
    let mut failure = None;
    while let Some((guest, verdict)) = supervisor.next_verdict() {
        if failure.is_some() || guest.is_some() && verdict.name == "stopped" {
            continue;
        }
        // Both guests time out, and the first to say so need not be the one that hung.
        let guest = guest.filter(|_| verdict.name != "timeout");
        if let Some(side) = guest {
            cases[side].verdict = Some(verdict.clone());
        }
        let is_awaited = |side: usize| has_command[side] || has_command == [false; 2];
        if verdict.status != status::SUCCESS {
            failure = Some((guest, verdict));
        } else if (0..2).all(|side| cases[side].verdict.is_some() || !is_awaited(side)) {
            cases
                .iter_mut()
                .for_each(|case| _ = case.verdict.get_or_insert_with(|| verdict.clone()));
        } else {
            continue;
        }
        vms.iter().for_each(|vm| _ = vm.stop());
    }
    failure
}

/// Also copies what is written to a log.
struct Logged<W>(Option<ReportFile>, W);

impl<W: Write> Write for Logged<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.iter_mut().try_for_each(|log| log.write(bytes)).map_err(io::Error::other)?;
        self.1.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

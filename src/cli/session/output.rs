//! Which of a system's output goes to the standard streams, and to the logs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem::{Error, Finding, Guest, ONLY_GUEST, OutputStream, remote_names};
use tandem_findings::console_text;
use tandem_machine::is_linux;
use tandem_spec::{Expectations, GuestSpec, SystemSpec};

use super::prefix::Prefixed;
use super::report_file::{ProtectedFiles, ReportFile, cannot_write};
use crate::stdio::{self, Raw};

/// Enough for an oops and the panic after it.
const CONSOLE_LINES: usize = 300;

type Writer = Box<dyn Write + Send>;

/// The command that runs the system, on which the form of its output and its reports depends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    OneGuest,
    Pair,
    System,
}

impl Layout {
    /// Whether standard input is typed at a guest's console.
    pub(super) fn is_interactive(self, spec: &SystemSpec) -> bool {
        self == Self::OneGuest && spec.guests.iter().all(|(_, guest)| guest.exec.is_none())
    }

    /// The standard stream that shows the console of `guest`, if any does.
    pub(super) fn console_of(self, guest: &GuestSpec, spec: &SystemSpec) -> Option<OutputStream> {
        let shows_commands = match self {
            Self::Pair => spec.guests.iter().any(|(_, guest)| guest.exec.is_some()),
            Self::OneGuest | Self::System => guest.exec.is_some(),
        };
        if shows_commands {
            guest.verbose.then_some(OutputStream::Stderr)
        } else {
            Some(OutputStream::Stdout)
        }
    }

    /// Keeps Linux's boot off the consoles, where each byte costs two exits, if nobody could tell. It is all
    /// guests or none, or a command could start long before the guest that serves it is up.
    pub(super) fn hush(self, spec: &mut SystemSpec) {
        let guests = || spec.guests.iter().map(|(_, guest)| guest);
        let files =
            |guest: &GuestSpec| (guest.kernel.clone(), guest.initrd.clone(), guest.cmdline.clone());
        let has_our_init =
            |guest| guests().any(|it| it.exec.is_some() && files(it) == files(guest));
        let is_about_the_log = |text: &OsString| {
            ["quiet", "loglevel", "debug", "console"]
                .iter()
                .any(|word| text.to_string_lossy().contains(word))
        };
        let is_unread = |guest: &GuestSpec| {
            let Expectations { expect, fail_on, .. } = &guest.expectations;
            self.console_of(guest, spec).is_none()
                && expect.is_empty()
                && fail_on.is_empty()
                && !guest.cmdline.iter().any(is_about_the_log)
        };
        let quiet = Vec::from_iter(guests().map(|it| has_our_init(it) && is_unread(it)));
        if quiet.contains(&true)
            && guests().zip(&quiet).all(|(guest, &is_quiet)| is_quiet || !is_linux(guest))
        {
            spec.guests
                .iter_mut()
                .zip(quiet)
                .for_each(|((_, guest), is_quiet)| guest.quiet_boot = is_quiet);
        }
    }

    /// What each line of the member called `name` begins with.
    pub(super) fn prefix(self, name: &str) -> String {
        if self == Self::OneGuest { String::new() } else { format!("[{name}] ") }
    }

    /// The function for [`tandem::SystemBuilder::output`].
    pub(super) fn router(
        self,
        spec: &SystemSpec,
        logs: Logs,
    ) -> impl Fn(&str, OutputStream) -> Option<Writer> + use<> {
        let consoles =
            spec.guests.iter().map(|(name, it)| (name.clone(), self.console_of(it, spec)));
        // A remote processor's console is always shown, but never among a command's own output.
        let remotes = spec.guests.iter().flat_map(|(name, guest)| {
            let stream = self.console_of(guest, spec).unwrap_or(OutputStream::Stderr);
            remote_names(name, guest).into_iter().map(move |name| (name, Some(stream)))
        });
        let consoles = BTreeMap::from_iter(consoles.chain(remotes));
        move |name, stream| {
            // A guest's log is its console, and a process's log is all of its output.
            let (shown_on, is_logged) = match consoles.get(name) {
                Some(&console) if stream == OutputStream::Console => (console, true),
                guest => (Some(stream), guest.is_none()),
            };
            let shown = shown_on.map(|standard| self.standard_stream(standard, name));
            match logs.0.get(name).filter(|_| is_logged) {
                Some(log) => {
                    Some(Box::new(Logged(log.clone(), shown.unwrap_or(Box::new(io::sink())))))
                }
                None => shown,
            }
        }
    }

    /// Shows a finding of the guest called `name` on standard error. A kernel's report holds its
    /// own headline.
    pub(super) fn show_finding(self, name: &str, finding: &Finding) {
        let guest =
            if self == Self::OneGuest { "the guest".into() } else { format!("guest {name}") };
        let mut text = format!("tandem: {guest} has a finding of the kind {}:\n", finding.kind);
        let headline = Some(&*finding.message).filter(|it| !finding.report.contains(it));
        for line in headline.into_iter().chain(finding.report.lines()) {
            text += &format!("{}{line}\n", self.prefix(name));
        }
        stdio::write_errors(text);
    }

    fn standard_stream(self, stream: OutputStream, name: &str) -> Writer {
        let raw: Writer = match stream {
            OutputStream::Stderr => Box::new(Raw(io::stderr())),
            _ => Box::new(Raw(io::stdout())),
        };
        if name == ONLY_GUEST { raw } else { Box::new(Prefixed::new(format!("[{name}] "), raw)) }
    }
}

/// What reports and logs call a member.
pub(super) fn label(name: &str) -> &str {
    if name == ONLY_GUEST { "guest" } else { name }
}

/// The end of a console, each line after `prefix`. The lines of the guest's findings are left out,
/// since those are shown by themselves.
pub(super) fn console_tail(guest: &Guest, prefix: &str) -> String {
    let findings = guest.findings();
    let shown = findings.iter().filter(|it| !it.is_allowed).flat_map(|it| it.report.lines());
    let shown = BTreeSet::from_iter(shown);
    // Even a quiet boot puts its errors on the console, and those must not come twice.
    let mut lines = guest.boot_log().to_vec();
    let logged = BTreeSet::from_iter(guest.boot_log().iter().map(|line| console_text(line)));
    let console = guest.console().last_lines(CONSOLE_LINES);
    let is_whole = console.len() < CONSOLE_LINES;
    lines.retain(|_| is_whole);
    lines.extend(
        console.into_iter().filter(|line| !is_whole || !logged.contains(console_text(line))),
    );
    lines
        .iter()
        .filter(|line| !shown.contains(console_text(line).trim_end()))
        .map(|line| format!("{prefix}{line}\n"))
        .collect()
}

/// Where the guest has looked for hardware that we lack. It may be why it hangs or has crashed.
pub(super) fn unanswered_accesses(guest: &Guest, prefix: &str) -> String {
    let line = |access| format!("tandem: {prefix}no device answered at {access}\n");
    guest.stats().unanswered.iter().rev().map(line).collect()
}

pub(super) fn post_mortem(guest: &Guest, prefix: &str) -> String {
    guest
        .post_mortem()
        .iter()
        .flat_map(|it| it.lines())
        .map(|line| format!("tandem: {prefix}{line}\n"))
        .collect()
}

/// The files of `--log-dir`, by member.
pub(super) struct Logs(BTreeMap<String, Arc<Mutex<ReportFile>>>);

impl Logs {
    pub(super) fn create(
        folder: Option<&Path>,
        spec: &SystemSpec,
        protected: &ProtectedFiles,
    ) -> Result<Self, Error> {
        let Some(folder) = folder else { return Ok(Self(BTreeMap::new())) };
        std::fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))?;
        let names = spec.guests.iter().map(|it| &it.0).chain(spec.processes.iter().map(|it| &it.0));
        let remotes =
            Vec::from_iter(spec.guests.iter().flat_map(|(name, it)| remote_names(name, it)));
        let create = |name: &String| {
            let file = ReportFile::create(&folder.join(format!("{}.log", label(name))), protected)?;
            Ok((name.clone(), Arc::new(Mutex::new(file))))
        };
        names.chain(&remotes).map(create).collect::<Result<_, _>>().map(Self)
    }
}

/// Also copies what is written to a log.
struct Logged(Arc<Mutex<ReportFile>>, Writer);

impl Write for Logged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes).map_err(io::Error::other)?;
        self.1.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

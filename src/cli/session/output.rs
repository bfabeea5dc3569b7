//! Which of a system's output goes to the standard streams, and to the logs.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem::{Error, Guest, ONLY_GUEST, OutputStream};
use tandem_spec::{GuestSpec, SystemSpec};

use super::prefix::Prefixed;
use super::report_file::{Inputs, ReportFile, cannot_write};
use crate::stdio::Raw;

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
        let consoles = BTreeMap::from_iter(consoles);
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

    fn standard_stream(self, stream: OutputStream, name: &str) -> Writer {
        let raw: Writer = match stream {
            OutputStream::Stderr => Box::new(Raw(io::stderr())),
            _ => Box::new(Raw(io::stdout())),
        };
        if self == Self::OneGuest { raw } else { Box::new(Prefixed::new(self.prefix(name), raw)) }
    }
}

/// What reports and logs call a member.
pub(super) fn label(name: &str) -> &str {
    if name == ONLY_GUEST { "guest" } else { name }
}

/// The end of a console, each line after `prefix`.
pub(super) fn console_tail(guest: &Guest, prefix: &str) -> String {
    guest
        .console()
        .last_lines(CONSOLE_LINES)
        .iter()
        .map(|line| format!("{prefix}{line}\n"))
        .collect()
}

/// The files of `--log-dir`, by member.
pub(super) struct Logs(BTreeMap<String, Arc<Mutex<ReportFile>>>);

impl Logs {
    pub(super) fn create(
        folder: Option<&Path>,
        spec: &SystemSpec,
        inputs: &Inputs,
    ) -> Result<Self, Error> {
        let Some(folder) = folder else { return Ok(Self(BTreeMap::new())) };
        std::fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))?;
        let names = spec.guests.iter().map(|it| &it.0).chain(spec.processes.iter().map(|it| &it.0));
        let create = |name: &String| {
            let file = ReportFile::create(&folder.join(label(name)).with_extension("log"), inputs)?;
            Ok((name.clone(), Arc::new(Mutex::new(file))))
        };
        names.map(create).collect::<Result<_, _>>().map(Self)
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

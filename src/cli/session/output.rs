//! Which of a system's output goes to the standard streams, and to the logs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;

use tandem::{Finding, ONLY_GUEST, OutputStream, remote_names};
use tandem_machine::is_linux;
use tandem_spec::{Expectations, GuestSpec, SystemSpec};

use super::logs::{Logs, Writer};
use super::prefix::Prefixed;
use crate::stdio::{self, Raw};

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
    pub(super) fn use_quiet_boot(self, spec: &mut SystemSpec) {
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
            if is_logged { logs.tee(name, shown) } else { shown }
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

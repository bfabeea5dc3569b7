//! Moves one of Tandem's own commands into the emulated host.
//!
//! The same command line runs there. The files are the same too, but sockets and open streams are
//! not, so the command is told which paths to replace.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use clap::Args;
use tandem::{Error, ErrorKind, Outcome};
use tandem_emulator::{CACHED_ROOT, EmulatedHost, MEMORY_FOLDER, meeting};
use tandem_linux::Silent;
use tandem_os::Context;
use tandem_spec::{GdbAddress, GuestSpec};

use super::command::{EmulatedCommand, Service};
use crate::progress::Waiting;
use crate::stdio::{self, Raw};

/// Set for a command that has moved: the pairs of paths, as JSON.
const MOVED: &str = "TANDEM_MOVED";
/// Set for a command that starts again, to meet a peer in the emulated host.
pub const INVITED: &str = "TANDEM_INVITED";
/// Above any descriptor that the agent has open.
const FIRST_STREAM: i32 = 900;

type Replacements = Vec<(OsString, OsString)>;

static REPLACEMENTS: LazyLock<Option<Replacements>> =
    LazyLock::new(|| serde_json::from_str(&std::env::var(MOVED).ok()?).ok());

/// In a command that has moved, replaces `path` by the one to use there.
pub fn translate(path: &mut PathBuf) {
    if let Some((_, inside)) = REPLACEMENTS.iter().flatten().find(|it| it.0 == path.as_os_str()) {
        *path = inside.into();
        // If this fails, so does making the socket, with its own message.
        let _ =
            path.parent().filter(|it| it.starts_with(MEMORY_FOLDER)).map(std::fs::create_dir_all);
    }
}

#[derive(Args, Clone, Copy)]
pub struct EmulationOptions {
    /// Run in the emulated host, even if this machine's KVM would do
    #[arg(long)]
    emulate: bool,
    /// Fail where this machine's KVM will not do, and do not move into the emulated host
    #[arg(long, conflicts_with = "emulate")]
    no_emulate: bool,
}

impl EmulationOptions {
    /// Whether a command that runs here may still move later.
    pub fn may_move(self) -> bool {
        !self.no_emulate && REPLACEMENTS.is_none()
    }

    /// The move that a command with these guests and these links' sockets must make, if any.
    pub fn decide<'a>(
        self,
        mut guests: impl Iterator<Item = &'a GuestSpec>,
        sockets: Vec<PathBuf>,
    ) -> Result<Option<Move>, Error> {
        if !self.may_move() {
            return Ok(None);
        }
        let (why, host) = if self.emulate {
            ("--emulate was given".into(), None)
        } else if std::env::var_os(INVITED).is_some() {
            ("its peer is there".into(), None)
        } else if let Some(why) = guests.find_map(tandem_machine::missing_kvm) {
            (why, None)
        } else if let Some(host) = EmulatedHost::find(&sockets, &Silent)? {
            ("its peer is there".into(), Some(host))
        } else {
            return Ok(None);
        };
        Ok(Some(Move::new(why, sockets, host)))
    }
}

/// A move that has been decided.
pub struct Move {
    why: String,
    sockets: Vec<PathBuf>,
    host: Option<EmulatedHost>,
    command: EmulatedCommand,
    replacements: Replacements,
}

impl Move {
    fn new(why: String, sockets: Vec<PathBuf>, host: Option<EmulatedHost>) -> Self {
        Self { why, sockets, host, command: EmulatedCommand::default(), replacements: Vec::new() }
    }

    /// Passes standard input on. For a console, a terminal stays one.
    pub fn pass_input(&mut self, is_console: bool) {
        self.command.has_input = true;
        self.command.terminal.extend((is_console && io::stdin().is_terminal()).then_some(0));
    }

    /// Lets what the command writes to `path` go to `stream`, or else to its own descriptor `fd`.
    pub fn pass_stream(&mut self, path: &Path, stream: Result<File, i32>) {
        let fd = stream.map_or_else(
            |fd| fd,
            |file| {
                let fd = self.command.outputs.last().map_or(FIRST_STREAM, |last| last.0 + 1);
                self.command.outputs.push((fd, Box::new(Raw(file))));
                fd
            },
        );
        self.replacements.push((path.into(), format!("/dev/fd/{fd}").into()));
    }

    /// Serves the control socket at `path` on this machine.
    pub fn pass_control(&mut self, path: &Path) -> Result<(), Error> {
        let inside = self.replace(path, MEMORY_FOLDER)?;
        self.command.sockets.push((Service::Control(path.into()), inside));
        Ok(())
    }

    /// Listens for gdb at `address` on this machine. The command knows that socket as `path`.
    pub fn pass_gdb(&mut self, address: &GdbAddress, path: &Path) -> Result<(), Error> {
        let inside = self.replace(path, MEMORY_FOLDER)?;
        self.command.sockets.push((Service::Gdb(address.clone()), inside));
        Ok(())
    }

    /// Lets the command map the file at `path` for writing.
    pub fn pass_memory_file(&mut self, path: &Path) -> Result<(), Error> {
        self.replace(path, CACHED_ROOT).map(drop)
    }

    fn replace(&mut self, path: &Path, folder: &str) -> Result<PathBuf, Error> {
        let outside = meeting::canonical(path);
        let outside = outside
            .map_err(|error| Error::from_cause(ErrorKind::Config, error).about(path.display()))?;
        let inside = OsString::from_iter([folder.as_ref(), outside.as_os_str()]);
        self.replacements.push((path.into(), inside.clone()));
        Ok(inside.into())
    }

    /// Says that the command moves, and why.
    pub fn announce(&self) {
        stdio::say_on_this_thread(&format!(
            "moving into the emulated host, which is slow: {}",
            self.why
        ));
    }

    /// Runs this command line there. The inner error is for a run that was killed, and so wrote no report.
    pub fn run(mut self, waiting: &Waiting) -> Result<Result<u8, Outcome>, Error> {
        for socket in self.sockets.clone() {
            self.replace(&socket, MEMORY_FOLDER)?;
        }
        let for_gdb = self.command.sockets.iter().any(|it| matches!(it.0, Service::Gdb(_)));
        let host =
            self.host.map_or_else(|| EmulatedHost::join(&self.sockets, for_gdb, waiting), Ok)?;
        let program = std::env::current_exe().context("find Tandem's own program")?;
        self.command.words =
            [program.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
        let replacements =
            serde_json::to_string(&self.replacements).context("describe the move")?;
        self.command.variables =
            vec![(MOVED.into(), replacements.into()), ("TMPDIR".into(), MEMORY_FOLDER.into())];
        let ending = self.command.run(&host, waiting)?;
        match (ending.status.signal(), ending.unwritten) {
            (Some(signal), _) => Ok(Err(Outcome::Signalled(signal))),
            (None, Some(error)) if ending.status.success() => {
                Err(Error::output(error).about("cannot write the output"))
            }
            (None, _) => Ok(Ok(Outcome::Exited(ending.status).exit_status())),
        }
    }

    /// The whole move, for a command that writes no report.
    pub fn finish(self) -> crate::status::CommandResult {
        self.announce();
        crate::progress::cancellable(|waiting| {
            Ok(self.run(waiting)?.unwrap_or_else(|it| it.exit_status()))
        })
    }
}

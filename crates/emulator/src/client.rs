//! Joins an emulated host, or starts one, and runs a command in it.

use std::ffi::OsString;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::signal::SigSet;
use rustix::event::{PollFd, PollFlags};
use tandem_linux::{BuildContext, Progress};
use tandem_os::{Context, poll_until};
use tandem_spec::{Error, ErrorKind};

use crate::machine::Machine;
use crate::meeting;
use crate::qemu::Qemu;
use crate::wire::{
    self, Event, Join, Launch, Notice, Order, Request, SUBCOMMAND, TandemBuild, failure,
};

/// Far longer than a boot takes on a crowded machine.
const BOOT_LIMIT: Duration = Duration::from_secs(600);
/// How long a command that is invited into the host, or a server that is left, may take.
const HANDOVER_LIMIT: Duration = Duration::from_secs(10);
/// How often a wait checks whether it has been cancelled.
const TICK: Duration = Duration::from_millis(25);
/// Two commands that start at once may each start a server. The one that loses tries again.
const ATTEMPTS: u32 = 100;

/// A membership of an emulated host, which lasts until its last member has left.
pub struct EmulatedHost {
    membership: UnixStream,
}

enum Admission {
    Member(EmulatedHost),
    NotHere,
    Taken(PathBuf),
}

impl EmulatedHost {
    /// Starts a host for any one command.
    pub fn private(progress: &dyn Progress) -> Result<Self, Error> {
        let context = BuildContext::new(progress)?;
        let machine = Machine::prepare(&context, Qemu::choose(&context, false)?, false)?;
        match Self::ask(start_server(&machine)?, &join_request(&[], false)?, progress)? {
            Admission::Member(host) => Ok(host),
            _ => Err(failure("the emulated host's server has ended at its start")),
        }
    }

    /// Joins the host in which a command has named one of `sockets`, if there is one.
    pub fn find(sockets: &[PathBuf], progress: &dyn Progress) -> Result<Option<Self>, Error> {
        let servers = Vec::from_iter(servers_of(sockets));
        for server in servers {
            match Self::ask(server, &join_request(sockets, true)?, progress)? {
                Admission::Member(host) => return Ok(Some(host)),
                Admission::Taken(socket) => return Err(taken(&socket)),
                Admission::NotHere => {}
            }
        }
        Ok(None)
    }

    /// Joins the host for `sockets`, and starts it if need be. It is for Tandem's own commands.
    /// One that is started `for_gdb` has debug registers, if it can.
    pub fn join(
        sockets: &[PathBuf],
        for_gdb: bool,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let (request, mut invited) = (join_request(sockets, false)?, Vec::new());
        for attempt in 0..ATTEMPTS {
            let server = match servers_of(sockets).next() {
                Some(server) => server,
                None => {
                    let context = BuildContext::new(progress)?;
                    let qemu = Qemu::choose(&context, for_gdb)?;
                    start_server(&Machine::prepare(&context, qemu, true)?)?
                }
            };
            match Self::ask(server, &request, progress)? {
                Admission::Member(host) => return Ok(host),
                Admission::NotHere => std::thread::sleep(attempt * Duration::from_millis(1)),
                Admission::Taken(socket) if invited.contains(&socket) => {
                    return Err(taken(&socket));
                }
                Admission::Taken(socket) => {
                    if let Ok(invitation) = meeting::invite(&socket) {
                        await_answer(&invitation, HANDOVER_LIMIT, progress)?;
                    }
                    invited.push(socket);
                }
            }
        }
        Err(failure("cannot meet in an emulated host: a process of another user holds its name"))
    }

    fn ask(
        server: UnixStream,
        request: &Join,
        progress: &dyn Progress,
    ) -> Result<Admission, Error> {
        let host = Self { membership: server };
        let _ = wire::send(&host.membership, request);
        await_answer(&host.membership, BOOT_LIMIT, progress)?;
        match wire::receive_exactly(&host.membership) {
            Ok(Notice::Joined) => Ok(Admission::Member(host)),
            Ok(Notice::Taken(socket)) => Ok(Admission::Taken(socket.into())),
            Ok(Notice::Failed(why)) => Err(failure(why)),
            // A server whose last member has just left answers nothing.
            _ => Ok(Admission::NotHere),
        }
    }

    /// Waits until the host has booted. Then `before_start` runs, and the command starts. The inner
    /// error is the status and the reason of a command that could not.
    pub fn start(
        &self,
        launch: Launch,
        progress: &dyn Progress,
        before_start: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Result<RunningCommand, (ExitStatus, String)>, Error> {
        await_answer(&self.membership, BOOT_LIMIT, progress)?;
        let address = match wire::receive_exactly(&self.membership) {
            Ok(Notice::Ready(address)) => address,
            other => return Err(lost(other.ok())),
        };
        before_start()?;
        let orders = meeting::connect(&address).context("reach the emulated host")?;
        let _ = wire::send(&orders, &Request::Run(launch));
        match wire::receive_exactly(&orders) {
            Ok(Event::Started(id)) => Ok(Ok(RunningCommand { address, id, orders })),
            Ok(Event::Ended { status, problem }) => {
                Ok(Err((ExitStatus::from_raw(status), problem)))
            }
            Err(_) => Err(lost(wire::receive_exactly(&self.membership).ok())),
        }
    }

    /// Waits for the command's status, and for a problem of the host's if there is one.
    pub fn wait(&self, command: &RunningCommand) -> Result<(ExitStatus, String), Error> {
        match wire::receive_exactly(&command.orders) {
            Ok(Event::Ended { status, problem }) => Ok((ExitStatus::from_raw(status), problem)),
            _ => Err(lost(wire::receive_exactly(&self.membership).ok())),
        }
    }
}

impl Drop for EmulatedHost {
    /// Waits until the server has cleaned up.
    fn drop(&mut self) {
        let _ = self.membership.shutdown(Shutdown::Write);
        let _ = self.membership.set_read_timeout(Some(HANDOVER_LIMIT));
        let _ = self.membership.read_to_end(&mut Vec::new());
    }
}

/// A command in an emulated host. It is killed when this is dropped.
pub struct RunningCommand {
    address: String,
    id: i32,
    orders: UnixStream,
}

impl RunningCommand {
    /// Has no effect once the command has ended.
    pub fn order(&self, order: &Order) {
        let _ = wire::send(&self.orders, order);
    }

    /// The other end of the command's descriptor `fd`. Each can be had once.
    pub fn stream(&self, fd: i32) -> Result<UnixStream, Error> {
        self.open(&Request::Stream { command: self.id, fd })
    }

    /// A connection to the socket that the command has made, or will make, at `socket`.
    pub fn connect(&self, socket: &Path) -> Result<UnixStream, Error> {
        self.open(&Request::Connect { command: self.id, socket: socket.into() })
    }

    fn open(&self, request: &Request) -> Result<UnixStream, Error> {
        let stream =
            meeting::connect(&self.address).and_then(|it| wire::send(&it, request).map(|()| it));
        Ok(stream.context("reach the emulated host")?)
    }
}

fn servers_of(sockets: &[PathBuf]) -> impl Iterator<Item = UnixStream> {
    sockets.iter().flat_map(|it| meeting::connect(&meeting::server_name(&meeting::canonical(it)?)?))
}

fn join_request(sockets: &[PathBuf], is_optional: bool) -> Result<Join, Error> {
    let canonical = |socket: &PathBuf| {
        let found = meeting::canonical(socket).map(OsString::from);
        found.map_err(|error| {
            Error::from_cause(ErrorKind::Link, error).about(format!("link {}", socket.display()))
        })
    };
    let mut sockets = sockets.iter().map(canonical).collect::<Result<Vec<_>, _>>()?;
    // Two servers that race for the same names must take them in the same order, or each could end
    // up with some.
    sockets.sort();
    let path = std::env::current_exe().context("find Tandem's own program")?;
    let modified = path.metadata().context("find Tandem's own program")?.mtime();
    let build =
        TandemBuild { version: env!("CARGO_PKG_VERSION").into(), path: path.into(), modified };
    Ok(Join { build, sockets, is_optional })
}

fn start_server(machine: &Machine) -> Result<UnixStream, Error> {
    let start = || {
        let (ours, theirs) = UnixStream::pair()?;
        let mut server = Command::new(std::env::current_exe()?);
        server.args([SUBCOMMAND, "server"]).current_dir("/");
        server.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: these system calls are safe between fork and exec, and close nothing before the exec.
        unsafe {
            server.pre_exec(|| {
                // The server may outlive us, and must not hold a pipe of our caller's open meanwhile.
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
                // Ctrl-C and supervisors signal our whole process group.
                nix::unistd::setsid()?;
                Ok(SigSet::empty().thread_set_mask()?)
            })
        };
        server.spawn()?;
        wire::send(&ours, machine).map(|()| ours)
    };
    Ok(start().context("start the emulated host's server")?)
}

/// Waits until `stream` can be read, or `progress` cancels.
fn await_answer(
    stream: &UnixStream,
    limit: Duration,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let (started, mut fds) = (Instant::now(), [PollFd::new(stream, PollFlags::IN)]);
    loop {
        poll_until(&mut fds, Some(Instant::now() + TICK)).context("wait for the emulated host")?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        progress.check_cancelled()?;
        if started.elapsed() > limit {
            return Err(failure(format!("the emulated host has not answered in {limit:?}")));
        }
    }
}

fn lost(notice: Option<Notice>) -> Error {
    match notice {
        Some(Notice::Failed(why)) => failure(why.trim_end()),
        _ => failure("the emulated host ended before the command did"),
    }
}

fn taken(socket: &Path) -> Error {
    let why = format!(
        "link {}: a program outside the emulated host listens there, and the two cannot share memory; if it is Tandem, give it --emulate",
        socket.display()
    );
    Error::new(ErrorKind::Link, why)
}

//! Runs inside the emulated host, and starts its commands.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{sleep, spawn};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::stat::{Mode, umask};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustix::termios::{Winsize, tcsetwinsize};
use tandem_os::Context;
use tandem_spec::{Error, status};

use crate::relay::{pump, relay};
use crate::tunnel::Tunnel;
use crate::wire::{self, Event, Launch, Order, Request};

/// How long a command has to end after a signal.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// Our ends of each command's streams, by its process ID and their numbers, until they are asked for.
static STREAMS: Mutex<BTreeMap<i32, BTreeMap<i32, File>>> = Mutex::new(BTreeMap::new());
/// The commands that have not ended.
static RUNNING: Mutex<Vec<i32>> = Mutex::new(Vec::new());

/// Takes the tunnel as its standard input. A host that is not shared ends with its one command.
pub fn main(is_shared: bool) -> Result<(), Error> {
    let port = || io::stdin().as_fd().try_clone_to_owned().map(File::from).context("take the port");
    let tunnel = Tunnel::new(port()?);
    tunnel.announce_ready().context("greet the server")?;
    let on_open = |client| _ = spawn(move || serve(&client, is_shared));
    Ok(Err(tunnel.serve(BufReader::with_capacity(64 << 10, port()?), || {}, on_open))
        .context("read from the server")?)
}

fn serve(client: &UnixStream, is_shared: bool) -> io::Result<()> {
    let mut input = BufReader::new(client.try_clone()?);
    match wire::receive(&mut input)? {
        Request::Run(launch) => run(&launch, input, client, is_shared),
        Request::Stream { command, fd } => {
            let stream = STREAMS.lock().get_mut(&command).and_then(|it| it.remove(&fd));
            let stream = stream.ok_or(io::ErrorKind::NotFound)?;
            if fd == 0 { pump(input, stream) } else { pump(stream, client) }
        }
        Request::Connect { command, socket } => {
            while RUNNING.lock().contains(&command) {
                if let Ok(server) = tandem_link::connect_private(Path::new(&socket)) {
                    relay(input, client, &server);
                    break;
                }
                sleep(POLL);
            }
            Ok(())
        }
    }
}

fn run(
    launch: &Launch,
    mut orders: BufReader<UnixStream>,
    client: &UnixStream,
    is_shared: bool,
) -> io::Result<()> {
    let (mut child, streams, terminal) = match start(launch) {
        Ok(started) => started,
        Err(ended) => return wire::send(client, &ended),
    };
    let (id, is_cancelled) = (child.id().cast_signed(), Arc::new(AtomicBool::new(false)));
    let group = Pid::from_raw(id);
    STREAMS.lock().insert(id, streams);
    RUNNING.lock().push(id);
    let _ = wire::send(client, &Event::Started(id));
    let cancelled = is_cancelled.clone();
    spawn(move || {
        while let Ok(order) = wire::receive(&mut orders) {
            match order {
                Order::Resize(size) => terminal.iter().for_each(|it| _ = resize(it, size)),
                Order::Signal(number) if is_shared => {
                    _ = kill(group, Signal::try_from(number).ok())
                }
                Order::Signal(number) => {
                    cancelled.store(true, Ordering::Relaxed);
                    let _ = killpg(group, Signal::try_from(number).ok());
                    spawn(move || {
                        sleep(GRACE);
                        killpg(group, Signal::SIGKILL)
                    });
                }
            }
        }
        // The client has gone. As on hardware, the command's own helpers clean up after it.
        if RUNNING.lock().contains(&id) {
            let _ = kill(group, Signal::SIGKILL);
        }
        STREAMS.lock().remove(&id);
    });
    let status = child.wait()?.into_raw();
    RUNNING.lock().retain(|&it| it != id);
    // A shell dies of the signal at once, while the programs that it started still write their reports.
    while is_cancelled.load(Ordering::Relaxed) && killpg(group, None).is_ok() {
        sleep(POLL);
    }
    let problem = if is_shared { String::new() } else { finish()? };
    let status =
        if status == 0 && !problem.is_empty() { i32::from(status::FAILED) << 8 } else { status };
    wire::send(client, &Event::Ended { status, problem })
}

/// Ends whatever the command has left running, and saves its files. Returns what went wrong.
fn finish() -> io::Result<String> {
    // This spares the caller and init.
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let mut script = Command::new("/proc/1/root/bin/busybox");
    let output = script.args(["chroot", "/proc/1/root", "/finish"]).output()?;
    if output.status.success() {
        return Ok(String::new());
    }
    let why = String::from_utf8_lossy(&output.stderr);
    Ok(format!("cannot copy all new files in /tmp out of the emulated host\n{why}"))
}

type Started = (Child, BTreeMap<i32, File>, Option<File>);

/// A failure has the status that a shell would give.
fn start(launch: &Launch) -> Result<Started, Event> {
    let failed = |status: u8, problem| Event::Ended { status: i32::from(status) << 8, problem };
    let (folder, program) =
        (Path::new(&launch.folder), launch.words.first().cloned().unwrap_or_default());
    if !folder.is_dir() {
        return Err(failed(
            status::FAILED,
            format!("the emulated host has no folder {}", folder.display()),
        ));
    }
    let mut command = Command::new(&program);
    command.args(launch.words.iter().skip(1)).current_dir(folder).env_clear();
    command.envs(launch.environment.iter().cloned());
    let started = connect_streams(launch, &mut command)
        .and_then(|(streams, terminal)| Ok((command.spawn()?, streams, terminal)));
    started.map_err(|error| {
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        failed(status, format!("cannot run {}: {error}", program.display()))
    })
}

/// Returns our ends by their numbers, and the terminal if there is one.
fn connect_streams(
    launch: &Launch,
    command: &mut Command,
) -> io::Result<(BTreeMap<i32, File>, Option<File>)> {
    let terminal = if launch.terminal.is_empty() { None } else { Some(open_terminal(launch)?) };
    let (mut ours, mut theirs) = (BTreeMap::new(), Vec::<(i32, OwnedFd)>::new());
    for fd in (0..3).chain(launch.more_outputs.iter().copied()) {
        if let Some((master, slave)) = terminal.as_ref().filter(|_| launch.terminal.contains(&fd)) {
            // All that is written to the terminal comes as standard output.
            ours.extend(Some((fd, master.try_clone()?)).filter(|_| fd < 2));
            theirs.push((fd, slave.try_clone()?.into()));
        } else {
            let (reader, writer) = io::pipe().map(|(a, b)| (OwnedFd::from(a), OwnedFd::from(b)))?;
            let (our_end, their_end) = if fd == 0 { (writer, reader) } else { (reader, writer) };
            ours.insert(fd, our_end.into());
            theirs.push((fd, their_end));
        }
    }
    let (mask, is_controlled) =
        (Mode::from_bits_truncate(launch.umask), launch.terminal.contains(&1));
    // SAFETY: each of these system calls is safe between fork and exec, and nothing allocates. The
    // descriptors that are duplicated belong to the closure.
    unsafe {
        command.pre_exec(move || {
            for (number, end) in &theirs {
                Errno::result(nix::libc::dup2(end.as_raw_fd(), *number))?;
            }
            nix::unistd::setsid()?;
            if is_controlled {
                rustix::process::ioctl_tiocsctty(&theirs[0].1)?;
            }
            umask(mask);
            Ok(SigSet::empty().thread_set_mask()?)
        })
    };
    Ok((ours, terminal.map(|(master, _)| master)))
}

/// Unlike `openpty`, this lets no command that another thread starts inherit the two ends.
fn open_terminal(launch: &Launch) -> io::Result<(File, File)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = nix::pty::posix_openpt(flags)?;
    nix::pty::unlockpt(&master)?;
    let slave =
        File::from(nix::fcntl::open(nix::pty::ptsname_r(&master)?.as_str(), flags, Mode::empty())?);
    resize(&slave, launch.size)?;
    if !launch.terminal.contains(&1) {
        let mut settings = tcgetattr(&slave)?;
        cfmakeraw(&mut settings);
        tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
    }
    Ok((OwnedFd::from(master).into(), slave))
}

fn resize(terminal: &File, (ws_row, ws_col): (u16, u16)) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

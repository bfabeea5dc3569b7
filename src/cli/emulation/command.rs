//! Stands in for a command in the emulated host: passes its streams, signals and status on.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};

use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use tandem::Error;
use tandem_emulator::wire::{Launch, Order};
use tandem_emulator::{EmulatedHost, RunningCommand};
use tandem_gdb::Listener;
use tandem_os::{Context, EventFlag, await_readable};
use tandem_spec::{GdbAddress, status};

use crate::progress::Waiting;
use crate::stdio::{self, Raw};
use crate::terminal::RawMode;
use crate::{control_socket, signals};

/// A command, and what it gets of this process.
#[derive(Default)]
pub struct EmulatedCommand {
    pub words: Vec<OsString>,
    /// In addition to ours.
    pub variables: Vec<(OsString, OsString)>,
    /// Otherwise our input is left for whoever reads it next.
    pub has_input: bool,
    /// The standard streams that it gets as a terminal.
    pub terminal: Vec<i32>,
    /// Its further descriptors, and where they lead.
    pub outputs: Vec<(i32, Box<dyn Write + Send>)>,
    /// What to serve here, each with the socket that it stands for.
    pub sockets: Vec<(Service, PathBuf)>,
}

pub enum Service {
    Control(PathBuf),
    Gdb(GdbAddress),
}

impl Service {
    fn bind(&self) -> Result<Listener, Error> {
        match self {
            Self::Control(path) => control_socket::bind(path).map(Listener::Socket),
            Self::Gdb(address) => Listener::bind(address),
        }
    }
}

pub struct Ending {
    pub status: ExitStatus,
    /// The first signal that was passed on.
    pub signal: Option<Signal>,
    /// Why some of its output is lost.
    pub unwritten: Option<io::Error>,
}

impl EmulatedCommand {
    /// Call before any thread exists, or on the only one that has not blocked the signals.
    pub fn run(mut self, host: &EmulatedHost, waiting: &Waiting) -> Result<Ending, Error> {
        let mut listeners = Vec::new();
        // Bound only now, since their clients take that as the sign that requests are answered.
        let listen =
            || self.sockets.iter().try_for_each(|it| it.0.bind().map(|it| listeners.push(it)));
        let command = match host.start(self.launch()?, waiting, listen)? {
            Ok(command) => Arc::new(command),
            Err((status, why)) => {
                stdio::say(&why);
                return Ok(Ending { status, signal: None, unwritten: None });
            }
        };
        let signal = pass_signals(command.clone())?;
        let _raw_mode = self.terminal.contains(&0).then(RawMode::enter);
        let input = command.stream(0)?;
        if self.has_input {
            stdio::spawn("stdin", move || _ = stdio::copy_input(input, None))
                .context("start a thread")?;
        } else {
            drop(input);
        }

        // Each thread that still has something to pass on holds a sender.
        let (busy, failures) = mpsc::channel();
        self.outputs.push((1, Box::new(Raw(io::stdout()))));
        if !self.terminal.contains(&2) {
            self.outputs.push((2, Box::new(Raw(io::stderr()))));
        }
        for (fd, output) in self.outputs {
            let (stream, busy) = (command.stream(fd)?, busy.clone());
            let copy = move || {
                let copied = tandem_emulator::pump(&stream, output);
                let _ = stream.shutdown(Shutdown::Both);
                // As for any message of ours, a failure of standard error changes nothing.
                copied.err().filter(|_| fd != 2).into_iter().for_each(|error| _ = busy.send(error));
            };
            stdio::spawn("output", copy).context("start a thread")?;
        }
        let stop = EventFlag::new()?;
        let (status, problem) = std::thread::scope(|scope| {
            for (listener, (_, inside)) in listeners.into_iter().zip(self.sockets) {
                let (command, stop, busy) = (&command, &stop, busy.clone());
                scope.spawn(move || pass_connections(&listener, stop, command, &inside, &busy));
            }
            drop(busy);
            let ended = host.wait(&command);
            stop.raise();
            ended
        })?;

        let is_cut_short =
            || signal.get().is_some() || status.code() == Some(status::TIMED_OUT.into());
        let mut unwritten = None;
        while let Some(error) = stdio::await_writer(&failures, is_cut_short) {
            unwritten = unwritten.or(Some(error));
        }
        if !problem.is_empty() {
            stdio::say(problem.trim_end());
        }
        Ok(Ending { status, signal: signal.get().copied(), unwritten })
    }

    fn launch(&self) -> Result<Launch, Error> {
        // The mask can be read only by setting it.
        let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
        umask(mask);
        Ok(Launch {
            words: self.words.clone(),
            environment: std::env::vars_os().chain(self.variables.clone()).collect(),
            folder: std::env::current_dir().context("find the working folder")?.into(),
            umask: mask.bits(),
            terminal: self.terminal.clone(),
            size: terminal_size(),
            more_outputs: self.outputs.iter().map(|it| it.0).collect(),
        })
    }
}

fn terminal_size() -> (u16, u16) {
    rustix::termios::tcgetwinsize(io::stdin()).map_or((0, 0), |size| (size.ws_row, size.ws_col))
}

/// Returns the place of the first signal.
fn pass_signals(command: Arc<RunningCommand>) -> Result<Arc<OnceLock<Signal>>, Error> {
    let first = Arc::new(OnceLock::new());
    let noted = first.clone();
    let pass = move |signal| match signal {
        Signal::SIGWINCH => command.order(&Order::Resize(terminal_size())),
        _ => {
            let _ = noted.set(signal);
            command.order(&Order::Signal(signal as i32));
        }
    };
    signals::watch_also(Signal::SIGWINCH.into(), pass).context("watch for signals")?;
    Ok(first)
}

fn pass_connections(
    listener: &Listener,
    stop: &EventFlag,
    command: &RunningCommand,
    inside: &std::path::Path,
    busy: &Sender<io::Error>,
) {
    while await_readable([listener.as_fd(), stop.as_fd()], None).is_ok() && !stop.is_raised() {
        let Ok(client) = listener.try_accept() else { return };
        let Some(client) = client else { continue };
        let (Ok(server), busy) = (command.connect(inside), busy.clone()) else { continue };
        let _ = stdio::spawn("control", move || {
            tandem_emulator::relay(&client, &client, &server);
            drop(busy);
        });
    }
}

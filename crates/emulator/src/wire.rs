//! What client, server and agent say to each other: one JSON value a line.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tandem_spec::{Error, ErrorKind};

/// The hidden command of `tandem` that runs the server or the agent.
pub const SUBCOMMAND: &str = "emulated-host";
/// A command line and its environment have 2 MiB at most, and a byte takes up to four here.
const LONGEST_LINE: u64 = 16 << 20;

/// A client's first line to the server. It is a member until it closes the connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) build: TandemBuild,
    /// Its links' sockets on this machine, each in its canonical folder.
    pub(crate) sockets: Vec<OsString>,
    /// Whether to join only if a member has named one of those.
    pub(crate) is_optional: bool,
}

/// Which `tandem` a process is.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TandemBuild {
    pub(crate) version: String,
    pub(crate) path: OsString,
    pub(crate) modified: i64,
}

/// The server's lines to a member.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Nobody here has named the sockets, or another server was first.
    NotHere,
    /// A program outside the emulated host listens at this socket.
    Taken(OsString),
    Joined,
    /// Connections to this abstract socket now reach the agent.
    Ready(String),
    Failed(String),
}

/// The first line of a connection to the agent.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Goes on with an [`Order`] a line one way, and with [`Event`]s the other.
    Run(Launch),
    /// Goes on with the bytes of this descriptor of a command.
    #[expect(missing_docs, reason = "as above")]
    Stream { command: i32, fd: i32 },
    /// Goes on as a connection to a socket that a command will make.
    #[expect(missing_docs, reason = "as above")]
    Connect { command: i32, socket: OsString },
}

/// A command, and what it inherits.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The program and its arguments.
    pub words: Vec<OsString>,
    /// Its variables.
    pub environment: Vec<(OsString, OsString)>,
    /// Where it starts.
    pub folder: OsString,
    /// Its file mode mask.
    pub umask: u32,
    /// Those of its standard streams that are a terminal. With only its input, that terminal is raw.
    pub terminal: Vec<i32>,
    /// That terminal's rows and columns.
    pub size: (u16, u16),
    /// Descriptors that it can write to, beyond the standard ones.
    pub more_outputs: Vec<i32>,
}

/// What a client asks for while its command runs.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Send this signal. In a host that the command has to itself, its whole group gets it.
    Signal(i32),
    /// The terminal has these rows and columns now.
    Resize((u16, u16)),
}

/// What the agent tells of a command.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It runs, with this process ID.
    Started(i32),
    /// It has ended with this wait status, or could not start. A problem is for the user to read.
    #[expect(missing_docs, reason = "as above")]
    Ended { status: i32, problem: String },
}

pub(crate) fn send(mut to: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Reads one message.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(LONGEST_LINE).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Reads one message and no byte more, so that `poll` still tells whether another has come.
pub(crate) fn receive_exactly<T: DeserializeOwned>(from: &UnixStream) -> io::Result<T> {
    receive(&mut BufReader::with_capacity(1, from))
}

pub(crate) fn failure(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Host, why)
}

//! `tandem ctl`: a client of `--control`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::status::{self, CommandResult};
use crate::values;

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Options {
    /// The socket that was given to --control
    socket: PathBuf,
    /// Without one, JSON requests are read from standard input, one a line
    #[command(subcommand)]
    request: Option<Request>,
}

// The empty braces make serde refuse unknown fields there too.
#[derive(Debug, PartialEq, Subcommand, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Whether the guest runs, and which links have a peer
    Status {},
    /// The registers of each mailbox and each vCPU; looking consumes nothing
    Registers {},
    /// The state of each MSI-X vector
    Vectors {},
    /// Exits, wake-ups and signals so far
    Counters {},
    /// Hold the guest
    Pause {},
    /// Let it go on
    Resume {},
    /// End the run, with status 143
    Stop {},
    /// Deliver an event as if the peer had signalled it
    Inject {
        /// 0 to 7
        channel: usize,
        /// Which event
        #[arg(long, value_enum, default_value_t)]
        #[serde(default)]
        event: EventKind,
        /// The word that comes with DATA; only while no peer is attached
        #[arg(long, value_parser = values::word)]
        word: Option<u32>,
        /// Which mailbox, in the order of --mbox-peer
        #[arg(long, value_name = "N", default_value_t)]
        #[serde(default)]
        mailbox: usize,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum EventKind {
    #[default]
    Data,
    TxDone,
}

pub fn main(options: &Options) -> CommandResult {
    let failed =
        |why: &dyn std::fmt::Display| format!("control socket {}: {why}", options.socket.display());
    let stream: UnixStream =
        tandem_link::connect_private(&options.socket).map_err(|error| failed(&error))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let requests: Box<dyn Iterator<Item = io::Result<String>>> = match &options.request {
        Some(request) => Box::new([Ok(serde_json::to_string(request)?)].into_iter()),
        None => Box::new(io::stdin().lines()),
    };
    let (mut answers, mut status) = (BufReader::new(&stream), status::SUCCESS);
    for request in requests {
        let request = request?;
        if request.trim_start_matches('\u{feff}').trim_ascii().is_empty() {
            continue;
        }
        (&stream).write_all((request + "\n").as_bytes()).map_err(|error| failed(&error))?;
        // Another server may never end a line.
        let is_json = answers
            .fill_buf()
            .map_err(|error| failed(&format!("no answer: {error}")))?
            .starts_with(b"{");
        let mut line = String::new();
        let answer: serde_json::Value = (is_json && answers.read_line(&mut line).is_ok())
            .then(|| serde_json::from_str(&line).ok())
            .flatten()
            .ok_or_else(|| failed(&"the guest has ended, or this is no control socket"))?;
        io::stdout().write_all(line.as_bytes())?;
        if answer["ok"] != true {
            crate::stdio::say(answer["error"].as_str().unwrap_or("refused"));
            status = status::FAILED;
        }
    }
    Ok(status)
}

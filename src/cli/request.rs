//! What the control socket takes: one JSON object a line.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

const LONGEST_REQUEST: u64 = 4096;
const DEFAULT_TIMEOUT_MS: u64 = 60_000;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Which guest of a system it is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest: Option<String>,
    /// How long a request that waits may take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    #[serde(flatten)]
    pub action: Action,
}

impl Request {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS))
    }
}

// The empty braces make serde refuse unknown fields there too.
#[derive(Debug, PartialEq, Subcommand, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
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
    /// Boot the guest again, on the same links
    Restart {},
    /// End the run, with status 143
    Stop {},
    /// Deliver an event as if the peer had signalled it
    Inject {
        /// 0 to 7
        channel: usize,
        /// Which event
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        #[serde(default)]
        event: EventKind,
        /// The word that comes with DATA; only while no peer is attached
        #[arg(long, value_parser = word)]
        word: Option<u32>,
        /// Which mailbox, in the order of its slot
        #[arg(long, value_name = "N", default_value_t)]
        #[serde(default)]
        mailbox: usize,
    },
    /// End the run with a pass, unless the kernels' last check finds something or a member is judged
    Finish {},
    /// Save the whole system as it is now, in place of an earlier checkpoint
    Checkpoint {},
    /// Put the whole system back to its checkpoint
    Restore {},
    /// Make the last check of the guest's kernel, and fail at a finding that fails the guest
    Check {},
    /// Wait until the guest can take commands
    Ready {},
    /// Wait until the guest has ended
    Wait {},
    /// Run a shell command in the guest; its output comes in base64
    Run { line: String },
    /// What has been found in the guest's kernel so far, and its TAP results
    Findings {},
    /// Wait for console output past a position, and give it in base64
    Console {
        /// How many bytes the console had printed
        #[arg(default_value_t)]
        #[serde(default)]
        since: usize,
    },
    /// Type at the console
    Type { text: String },
    /// Read a mailbox's shared memory, in base64
    ReadMemory {
        offset: usize,
        /// At most 1 MiB
        length: usize,
        /// Which mailbox, in the order of its slot
        #[arg(long, value_name = "N", default_value_t)]
        #[serde(default)]
        mailbox: usize,
    },
    /// Write to that memory
    WriteMemory {
        offset: usize,
        /// The bytes, in base64
        data: String,
        /// Which mailbox, in the order of its slot
        #[arg(long, value_name = "N", default_value_t)]
        #[serde(default)]
        mailbox: usize,
    },
    // The rest lasts as long as the connection, so it is of no use as a single command.
    /// Stop the run when this connection closes.
    #[command(skip)]
    StopOnClose {},
    /// Make this connection the scripted peer on a link.
    #[command(skip)]
    Join { link: String },
    /// Leave the link, as a death would.
    #[command(skip)]
    Leave {},
    /// Store a word and signal DATA.
    #[command(skip)]
    Send { channel: usize, word: u32 },
    /// Wait for DATA, read the word and signal TX_DONE.
    #[command(skip)]
    Receive { channel: usize },
    /// Signal one event.
    #[command(skip)]
    Signal { channel: usize, event: EventKind },
    /// Wait for one event.
    #[command(skip)]
    Await { channel: usize, event: EventKind },
    /// The guest's last word on a channel, and how often the guest has attached.
    #[command(skip)]
    Peek { channel: usize },
    /// Make this connection an rpmsg peer on a link. A host on ivshmem needs the remote's address.
    #[command(skip)]
    RpmsgJoin { link: String, role: RpmsgRole, address: Option<u64> },
    /// Leave that link.
    #[command(skip)]
    RpmsgLeave {},
    /// Offer a service.
    #[command(skip)]
    RpmsgAnnounce { name: String, address: u32 },
    /// End it.
    #[command(skip)]
    RpmsgWithdraw { name: String },
    /// Wait for a service of the other end.
    #[command(skip)]
    RpmsgService { name: String },
    /// Wait until the rings have been set up this often.
    #[command(skip)]
    RpmsgConnection { count: u64 },
    /// Send a message, whose bytes are in base64.
    #[command(skip)]
    RpmsgSend { source: u32, destination: u32, data: String },
    /// Wait for a message to an endpoint.
    #[command(skip)]
    RpmsgReceive { address: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RpmsgRole {
    Remote,
    Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum EventKind {
    #[default]
    #[serde(alias = "DATA")]
    Data,
    #[serde(alias = "TX_DONE")]
    TxDone,
}

/// A message word, in decimal or after `0x`.
pub fn word(text: &str) -> Result<u32, String> {
    tandem_spec::values::number(text)
        .ok_or_else(|| format!("{text:?} is not a 32-bit word such as 42 or 0xcafe"))
}

/// Each request in `stream`, or what is wrong with it. One that is too long is the last.
pub fn read_all(stream: impl Read) -> impl Iterator<Item = Result<Request, String>> {
    let mut lines = Some(BufReader::new(stream));
    std::iter::from_fn(move || {
        loop {
            let mut line = Vec::new();
            let read = lines.as_mut()?.take(LONGEST_REQUEST + 1).read_until(b'\n', &mut line);
            if read.ok().filter(|&length| length > 0)? as u64 > LONGEST_REQUEST {
                lines = None;
                return Some(Err(format!("a request has at most {LONGEST_REQUEST} bytes")));
            }
            // Some editors start a file with a byte order mark.
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if !text.is_empty() {
                return Some(
                    serde_json::from_slice(text).map_err(|error| format!("bad request: {error}")),
                );
            }
        }
    })
}

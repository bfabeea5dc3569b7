//! `tandem peer`: the other end of a link, from the shell.

mod ivshmem;
mod mailbox;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use clap::{Args, Subcommand};
use tandem::{Error, ErrorKind, Ivshmem, Link, Mode, Outcome};
use tandem_spec::{MailboxSpec, status, values};

use crate::status::CommandResult;
use crate::{signals, stdio};

/// How soon a wait notices that the command is to end.
const STEP: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The link, as for --mbox-peer
    #[arg(value_name = "SOCKET[,shm=SIZE][,side=0|1]")]
    link: MailboxSpec,
    /// The shared memory, a power of two from 4K [default: 2M, or the peer's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = values::byte_size)]
    shm: Option<u64>,
    /// SOCKET is an ivshmem server; a channel is then a vector
    #[arg(id = "is_ivshmem", long = "ivshmem", global = true, conflicts_with = "shm")]
    ivshmem: bool,
    /// With --ivshmem: ring this peer, and not all the others
    #[arg(long, global = true, value_name = "ID")]
    to: Option<u16>,
    /// End with status 124 after this time
    #[arg(long, global = true, value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Clone, Copy, Subcommand)]
enum Action {
    /// Acknowledge each message and send its word back
    Echo {
        /// End after this many messages
        #[arg(long, value_name = "N")]
        count: Option<u64>,
    },
    /// Send one message, and wait until it is taken
    Send {
        /// 0 to 7, or an ivshmem vector
        channel: u16,
        /// The message word, such as 42 or 0xcafe
        #[arg(default_value = "1", value_parser = crate::request::word)]
        word: u32,
        /// Also wait for a message back, and print its word
        #[arg(long)]
        reply: bool,
    },
    /// Print each event and change of the link (the default)
    Watch {
        /// End after this many events
        #[arg(long, value_name = "N")]
        count: Option<u64>,
        /// Acknowledge each message
        #[arg(long)]
        ack: bool,
    },
}

pub fn main(options: &Options) -> CommandResult {
    let (sender, outcomes) = mpsc::channel();
    let on_signal = sender.clone();
    signals::watch(move |signal| _ = on_signal.send(Some(Outcome::Signalled(signal as i32))))?;
    let link = Link::from_spec(&options.link, Mode::default(), options.shm);
    let action = options.action.unwrap_or(Action::Watch { count: None, ack: false });
    let (server, to) =
        (options.ivshmem.then(|| Ivshmem::socket(&options.link.socket).vectors(64)), options.to);
    let is_over = Arc::new(AtomicBool::new(false));
    let told = is_over.clone();
    // On a thread, since a peer or standard output can block it.
    stdio::spawn("peer", move || {
        let acted = match server {
            Some(server) => ivshmem::act(&server, action, to, &told),
            None if to.is_some() => Err("--to needs --ivshmem".into()),
            None => mailbox::act(&link, action, &told),
        };
        let _ = sender
            .send(acted.err().map(|why| Outcome::Failed(Error::from_cause(ErrorKind::Link, why))));
    })?;

    let outcome = outcomes.recv_timeout(options.timeout.unwrap_or(Duration::MAX));
    let Some(outcome) = outcome.unwrap_or_else(|_| Some(Outcome::TimedOut)) else {
        return Ok(status::SUCCESS);
    };
    if outcome.exit_status() != status::FAILED {
        // Gives it the time to leave the link.
        is_over.store(true, Ordering::Relaxed);
        let _ = outcomes.recv_timeout(20 * STEP);
    }
    stdio::say(&outcome.to_string());
    Ok(outcome.exit_status())
}

/// Waits in short steps until something comes or the command is to end.
fn wait_in_steps<T>(
    is_over: &AtomicBool,
    wait: impl Fn(Duration) -> Result<T, tandem::Error>,
) -> CommandResult<T> {
    while !is_over.load(Ordering::Relaxed) {
        match wait(STEP) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            result => return Ok(result?),
        }
    }
    Err("interrupted".into())
}

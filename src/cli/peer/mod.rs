//! `tandem peer`: the other end of a link, from the shell.

mod ivshmem;
mod mailbox;
mod waiter;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use tandem::{Ivshmem, Link, Mode, Outcome};
use tandem_spec::{MailboxSpec, status, values};
use waiter::Waiter;

use crate::status::CommandResult;
use crate::{signals, stdio};

/// How long an action that was interrupted may take to leave its link.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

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

enum Message {
    /// The action has ended, and has left its link.
    Done(CommandResult<()>),
    Interrupt(Outcome),
}

pub fn main(options: &Options) -> CommandResult {
    let (sender, messages) = mpsc::channel();
    let on_signal = sender.clone();
    signals::watch(move |signal| {
        _ = on_signal.send(Message::Interrupt(Outcome::Signalled(signal as i32)))
    })?;
    let link = Link::from_spec(&options.link, Mode::default(), options.shm);
    let action = options.action.unwrap_or(Action::Watch { count: None, ack: false });
    let (server, to) =
        (options.ivshmem.then(|| Ivshmem::socket(&options.link.socket).vectors(64)), options.to);
    let waiter = Waiter::new(matches!(action, Action::Watch { .. }));
    let its_waiter = waiter.clone();
    // On a thread, since a peer or standard output can block it.
    stdio::spawn("peer", move || {
        let acted = match server {
            Some(server) => ivshmem::act(&server, action, to, &its_waiter),
            None if to.is_some() => Err("--to needs --ivshmem".into()),
            None => mailbox::act(&link, action, &its_waiter),
        };
        let _ = sender.send(Message::Done(acted));
    })?;

    let outcome = match messages.recv_timeout(options.timeout.unwrap_or(Duration::MAX)) {
        Ok(Message::Done(acted)) => return acted.map(|()| status::SUCCESS),
        Ok(Message::Interrupt(outcome)) => outcome,
        Err(_) => Outcome::TimedOut,
    };
    waiter.interrupt();
    // A further signal must not cut this wait short, or the socket would stay.
    let deadline = Instant::now() + LEAVE_TIMEOUT;
    let time_left = || deadline.saturating_duration_since(Instant::now());
    while let Ok(Message::Interrupt(_)) = messages.recv_timeout(time_left()) {}
    stdio::say(&outcome.to_string());
    Ok(outcome.exit_status())
}

//! `tandem peer`: the other end of a link, from the shell.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use clap::{Args, Subcommand};
use tandem::{Activity, CHANNELS, ErrorKind, Event, HostPeer, Link, Mode, Outcome};

use crate::status::{self, CommandResult, Verdict};
use crate::values::{self, LinkSpec};
use crate::{signals, stdio};

/// How soon a wait notices that the command is to end.
const STEP: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The link, as for --mbox-peer
    #[arg(value_name = "SOCKET[,shm=SIZE][,side=0|1]", value_parser = LinkSpec::parse)]
    link: LinkSpec,
    /// The shared memory, a power of two from 4K [default: 2M, or the peer's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = values::byte_size)]
    shm: Option<u64>,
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
        /// 0 to 7
        #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..CHANNELS as u64))]
        channel: usize,
        /// The message word, such as 42 or 0xcafe
        #[arg(default_value = "1", value_parser = values::word)]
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
    let (sender, verdicts) = mpsc::channel();
    let on_signal = sender.clone();
    signals::watch(move |signal| _ = on_signal.send(Some(Verdict::signalled(signal))))?;
    let link = options.link.link(Mode::default(), options.shm);
    let action = options.action.unwrap_or(Action::Watch { count: None, ack: false });
    let is_over = Arc::new(AtomicBool::new(false));
    let told = is_over.clone();
    // On a thread, since a peer or standard output can block it.
    stdio::spawn("peer", move || {
        _ = sender.send(act(&link, action, &told).err().map(Verdict::failed))
    })?;

    let verdict = verdicts.recv_timeout(options.timeout.unwrap_or(Duration::MAX));
    let Some(verdict) = verdict.unwrap_or_else(|_| Some(Outcome::TimedOut.into())) else {
        return Ok(status::SUCCESS);
    };
    if verdict.status != status::FAILED {
        // Gives it the time to leave the link.
        is_over.store(true, Ordering::Relaxed);
        let _ = verdicts.recv_timeout(20 * STEP);
    }
    stdio::say(&verdict.message);
    Ok(verdict.status)
}

fn act(link: &Link, action: Action, is_over: &AtomicBool) -> CommandResult<()> {
    let peer = HostPeer::join(link)?;
    let next = || -> CommandResult<Activity> {
        while !is_over.load(Ordering::Relaxed) {
            match peer.next(STEP) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                result => return Ok(result?),
            }
        }
        Err("interrupted".into())
    };
    match action {
        Action::Echo { count } => echo(&peer, count.unwrap_or(u64::MAX), next),
        Action::Send { channel, word, reply } => send(&peer, channel, word, reply, next),
        Action::Watch { count, ack } => watch(&peer, count.unwrap_or(u64::MAX), ack, next),
    }
}

fn echo(
    peer: &HostPeer,
    mut left: u64,
    next: impl Fn() -> CommandResult<Activity>,
) -> CommandResult<()> {
    while left > 0 {
        if let Activity::Event(Event::Data(channel)) = next()? {
            let word = peer.word(channel)?;
            peer.signal(Event::TxDone(channel))?;
            peer.send(channel, word)?;
            left -= 1;
        }
    }
    Ok(())
}

fn send(
    peer: &HostPeer,
    channel: usize,
    word: u32,
    mut wants_reply: bool,
    next: impl Fn() -> CommandResult<Activity>,
) -> CommandResult<()> {
    // What was held for this end from before answers nothing of ours.
    let _ = peer.wait(Event::TxDone(channel), Duration::ZERO);
    peer.send(channel, word)?;
    let (mut is_taken, mut has_left) = (false, false);
    while !is_taken || wants_reply {
        // The last signals of a peer that has left may still wait.
        let last =
            || peer.next(Duration::ZERO).map_err(|_| "the peer left before it answered".into());
        match if has_left { last() } else { next() }? {
            Activity::Event(event) if event == Event::TxDone(channel) => is_taken = true,
            Activity::Event(event) if event == Event::Data(channel) && wants_reply => {
                writeln!(io::stdout(), "{:#x}", peer.word(channel)?)?;
                peer.signal(Event::TxDone(channel))?;
                wants_reply = false;
            }
            Activity::LinkChanged => has_left |= !peer.is_attached(),
            _ => {}
        }
    }
    Ok(())
}

fn watch(
    peer: &HostPeer,
    mut left: u64,
    ack: bool,
    next: impl Fn() -> CommandResult<Activity>,
) -> CommandResult<()> {
    while left > 0 {
        let activity = next()?;
        let line = match activity {
            Activity::Event(Event::Data(channel)) => {
                format!("data {channel} {:#x}", peer.word(channel)?)
            }
            Activity::Event(Event::TxDone(channel)) => format!("tx_done {channel}"),
            _ => if peer.is_attached() { "attached" } else { "left" }.into(),
        };
        if let (Activity::Event(Event::Data(channel)), true) = (activity, ack) {
            peer.signal(Event::TxDone(channel))?;
        }
        writeln!(io::stdout(), "{line}")?;
        left -= u64::from(activity != Activity::LinkChanged);
    }
    Ok(())
}

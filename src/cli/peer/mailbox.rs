//! The actions on a mailbox link.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tandem::{Activity, Event, HostPeer, Link};

use super::{Action, wait_in_steps};
use crate::status::CommandResult;

pub fn act(link: &Link, action: Action, is_over: &AtomicBool) -> CommandResult<()> {
    let peer = HostPeer::join(link)?;
    let next = || wait_in_steps(is_over, |step| peer.next(step));
    match action {
        Action::Echo { count } => echo(&peer, count.unwrap_or(u64::MAX), next),
        Action::Send { channel, word, reply } => send(&peer, channel.into(), word, reply, next),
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
    let mut changes_told = 0;
    while left > 0 {
        let Activity::Event(event) = next()? else {
            // Changes can merge, as in a quick restart. They are arrivals and departures in turn.
            let (arrivals, is_attached) = (peer.attachments(), peer.is_attached());
            if peer.attachments() != arrivals {
                continue;
            }
            while changes_told < (2 * arrivals).saturating_sub(is_attached.into()) {
                writeln!(
                    io::stdout(),
                    "{}",
                    if changes_told % 2 == 0 { "attached" } else { "left" }
                )?;
                changes_told += 1;
            }
            continue;
        };
        let line = match event {
            Event::Data(channel) => format!("data {channel} {:#x}", peer.word(channel)?),
            Event::TxDone(channel) => format!("tx_done {channel}"),
            other => other.to_string(),
        };
        if let (Event::Data(channel), true) = (event, ack) {
            peer.signal(Event::TxDone(channel))?;
        }
        writeln!(io::stdout(), "{line}")?;
        left -= 1;
    }
    Ok(())
}

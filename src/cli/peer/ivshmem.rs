//! The actions over ivshmem, where a channel is a vector and there are no words or acknowledgements.

use tandem::IvshmemActivity::{Joined, Left, Vector};
use tandem::{Error, ErrorKind, Ivshmem, IvshmemPeer};

use super::Action;
use super::waiter::Waiter;
use crate::status::CommandResult;

/// Rings go to the peer `to`, or to all the others.
pub fn act(
    server: &Ivshmem,
    action: Action,
    to: Option<u16>,
    waiter: &Waiter,
) -> CommandResult<()> {
    let peer = IvshmemPeer::join(server)?;
    let targets =
        || Vec::from_iter(peer.peers().into_iter().filter(|&id| to.is_none_or(|to| to == id)));
    let next_within = |step| {
        // Known peers can ring without the server, but no new one can come.
        let is_alone_for_good = !peer.has_server() && targets().is_empty();
        match peer.next(step) {
            Err(error) if error.kind() == ErrorKind::TimedOut && is_alone_for_good => Err(
                Error::new(ErrorKind::Link, "the ivshmem server went away, so no peer can come"),
            ),
            activity => activity,
        }
    };
    let next = || waiter.wait(next_within);
    match action {
        Action::Echo { count } => {
            for _ in 0..count.unwrap_or(u64::MAX) {
                let vector = loop {
                    if let Vector(vector) = next()? {
                        break vector;
                    }
                };
                // One that has just left needs no answer.
                targets().into_iter().for_each(|id| _ = peer.ring(id, vector));
            }
        }
        Action::Send { word: 0 | 2.., .. } => {
            return Err("an ivshmem doorbell carries no word".into());
        }
        Action::Send { channel, reply, .. } => {
            while targets().is_empty() {
                next()?;
            }
            targets().into_iter().try_for_each(|id| peer.ring(id, channel))?;
            while reply && next()? != Vector(channel) {}
        }
        Action::Watch { count, .. } => {
            waiter.print(format_args!("id {}", peer.id()))?;
            let mut left = count.unwrap_or(u64::MAX);
            while left > 0 {
                match next()? {
                    Joined(id) => waiter.print(format_args!("joined {id}"))?,
                    Left(id) => waiter.print(format_args!("left {id}"))?,
                    Vector(vector) => {
                        waiter.print(format_args!("vector {vector}"))?;
                        left -= 1;
                    }
                    _ => {}
                }
            }
        }
    }
    Ok(())
}

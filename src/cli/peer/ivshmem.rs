//! The actions over ivshmem, where a channel is a vector and there are no words or acknowledgements.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;

use tandem::IvshmemActivity::{Joined, Left, Vector};
use tandem::{Ivshmem, IvshmemPeer};

use super::{Action, wait_in_steps};
use crate::status::CommandResult;

/// Rings go to the peer `to`, or to all the others.
pub fn act(
    server: &Ivshmem,
    action: Action,
    to: Option<u16>,
    is_over: &AtomicBool,
) -> CommandResult<()> {
    let peer = IvshmemPeer::join(server)?;
    let next = || wait_in_steps(is_over, |step| peer.next(step));
    let targets =
        || Vec::from_iter(peer.peers().into_iter().filter(|&id| to.is_none_or(|to| to == id)));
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
            writeln!(io::stdout(), "id {}", peer.id())?;
            let mut left = count.unwrap_or(u64::MAX);
            while left > 0 {
                match next()? {
                    Joined(id) => writeln!(io::stdout(), "joined {id}")?,
                    Left(id) => writeln!(io::stdout(), "left {id}")?,
                    Vector(vector) => {
                        left -= writeln!(io::stdout(), "vector {vector}").map(|()| 1)?
                    }
                    _ => {}
                }
            }
        }
    }
    Ok(())
}

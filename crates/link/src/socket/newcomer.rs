//! The join handshake as the newcomer, the end that connects, performs it.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::wire::{self, DESCRIPTORS, Message};
use crate::deadline::JoinDeadline;
use crate::end::{EndResources, Request};
use crate::error::Error;
use crate::fds::{receive, send};

/// Asks the listening end for the free side. Returns its resources and the listening socket, or
/// `None` if the other end went away and the join must start again.
pub(super) fn ask(
    stream: &UnixStream,
    request: Request,
    is_restart: bool,
    deadline: JoinDeadline,
) -> Result<Option<(EndResources, OwnedFd)>, Error> {
    wire::check_user(stream)?;
    // Ignore a failure: if the other end has hung up, what it sent before that tells us why.
    let _ =
        send(stream, &[wire::greeting(), wire::encode_request(request, is_restart)].concat(), &[]);

    let mut answer = [Message::default(); 2];
    let (mut filled, mut fds) = (0, Vec::new());
    while filled < size_of_val(&answer) {
        deadline.wait(Some(stream.as_fd()), "an answer from the program that listens there")?;
        match receive(stream, &mut answer.as_flattened_mut()[filled..], &mut fds, DESCRIPTORS)? {
            Some(0) => return Ok(None),
            Some(count) => filled += count,
            None => {}
        }
        wire::check_greeting(&answer.as_flattened()[..filled])?;
    }
    let welcome = wire::decode_verdict(&answer[1], fds, request)?;
    Ok(send(stream, &wire::CONFIRM, &[]).ok().map(|()| welcome))
}

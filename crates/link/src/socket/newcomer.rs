//! A join, as the end that connects sees it.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};

use super::Patience;
use super::wire::{self, DESCRIPTORS, Message};
use crate::end::Seat;
use crate::error::Doing;
use crate::{Error, Request};

/// Asks for the free seat. `None` means that the other end went away, so start again.
pub(super) fn ask(
    stream: &UnixStream,
    request: Request,
    patience: Patience,
) -> Result<Option<(Seat, OwnedFd)>, Error> {
    wire::check_user(stream)?;
    // If the other end has hung up, what it said before that still tells why.
    let _ = wire::send(stream, &[wire::greeting(), wire::encode_request(request)].concat(), &[]);

    let mut answer = [Message::default(); 2];
    let (mut filled, mut fds) = (0, Vec::new());
    while filled < size_of_val(&answer) {
        patience.wait(Some(stream.as_fd()), "an answer from the program that listens there")?;
        match receive(stream, &mut answer.as_flattened_mut()[filled..], &mut fds)? {
            Some(0) => return Ok(None),
            Some(count) => filled += count,
            None => {}
        }
        wire::check_greeting(&answer.as_flattened()[..filled])?;
    }
    let welcome = wire::decode_verdict(&answer[1], fds, request)?;
    Ok(wire::send(stream, &wire::SEATED, &[]).ok().map(|()| welcome))
}

/// The number of bytes, 0 at the end of the stream, or `None` when nothing is there yet.
fn receive(
    stream: &UnixStream,
    bytes: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> Result<Option<usize>, Error> {
    let action = "receive the link's descriptors";
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS + 1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received =
        match rustix::net::recvmsg(stream, &mut [IoSliceMut::new(bytes)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNRESET) => return Ok(Some(0)),
            result => result.doing(action)?,
        };
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed);
        }
    }
    if fds.len() > DESCRIPTORS {
        return Err(Error::Protocol("it sent the wrong number of descriptors"));
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        // There was room in the buffer, so there was none in the descriptor table.
        return Err(Errno::MFILE).doing(action);
    }
    Ok(Some(received.bytes))
}

//! Sends and receives bytes with descriptors (SCM_RIGHTS) on a UNIX socket, without blocking.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tandem_os::{Context, EventFlag};

use crate::error::Error;

/// The most descriptors that Linux passes in one message (SCM_MAX_FD).
const MAX_FDS: usize = 253;

/// Sends one message. It must be short enough that the kernel never sends only a part.
pub(crate) fn send(
    stream: &UnixStream,
    bytes: &[u8],
    fds: &[BorrowedFd],
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    rustix::net::sendmsg(stream, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
}

/// The number of bytes, 0 at the end of the stream, or `None` when nothing is there yet. Fails if
/// `fds` comes to hold more than `expected`.
pub(crate) fn receive(
    stream: &UnixStream,
    bytes: &mut [u8],
    fds: &mut Vec<OwnedFd>,
    expected: usize,
) -> Result<Option<usize>, Error> {
    let action = "receive descriptors";
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received =
        match rustix::net::recvmsg(stream, &mut [IoSliceMut::new(bytes)], &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNRESET) => return Ok(Some(0)),
            result => result.context(action)?,
        };
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed);
        }
    }
    if fds.len() > expected {
        return Err(Error::Protocol("it sent the wrong number of descriptors"));
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        // Our buffer fits any message, so truncation means that the descriptor table is full.
        Err(Errno::MFILE).context(action)?;
    }
    Ok(Some(received.bytes))
}

/// Takes over a descriptor that another process sent as an eventfd.
pub(crate) fn adopt_eventfd(fd: OwnedFd) -> Result<EventFlag, Error> {
    EventFlag::adopt(fd).ok_or(Error::Protocol("a descriptor is not an eventfd"))
}

//! The bytes and descriptors of a join. Each message is 16 bytes, little-endian.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io;
use rustix::net::sockopt;
use tandem_os::Context;
use tandem_spec::Side;

use crate::end::{EndResources, Request, signals};
use crate::error::{Error, Refusal};
use crate::event::EVENTS;
use crate::fds::{adopt_eventfd, send};
use crate::memory::{SharedMemory, Words, check_shm_size};

pub(super) type Message = [u8; 16];

pub(crate) const MAGIC: [u8; 8] = *b"TANDEMBX";
const VERSION: u32 = 1;
const ANY_SIDE: u32 = u32::MAX;
/// The flag in a request that marks a restart. An end that does not know the flag ignores it.
const RESTART: u32 = 1;

const WELCOME: u32 = 0;
const FULL: u32 = 1;
const SIDE_TAKEN: u32 = 2;
const SIZE_DIFFERS: u32 = 3;

/// The descriptors in a welcome: the listening socket, two memfds, and the eventfds of both
/// directions.
pub(super) const DESCRIPTORS: usize = 3 + 2 * EVENTS;

/// The last byte of a join. With it, the newcomer confirms that it has checked and accepted the
/// offer.
pub(super) const CONFIRM: [u8; 1] = [1];

fn pack(long: [u8; 8], first: u32, second: u32) -> Message {
    let bits = u128::from(u64::from_le_bytes(long)) | u128::from(first) << 64;
    (bits | u128::from(second) << 96).to_le_bytes()
}

fn unpack(message: &Message) -> ([u8; 8], u32, u32) {
    let [long @ .., a, b, c, d, e, f, g, h] = *message;
    (long, u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]))
}

pub(super) fn greeting() -> Message {
    pack(MAGIC, VERSION, 0)
}

/// Checks the bytes received so far, and fails as soon as they cannot be the start of a greeting.
pub(super) fn check_greeting(start: &[u8]) -> Result<(), Error> {
    if start.first() == Some(&0) {
        return Err(Error::IsIvshmem);
    }
    if start.iter().zip(MAGIC).any(|(&theirs, ours)| theirs != ours) {
        return Err(Error::NotAMailbox);
    }
    match start.first_chunk().map(unpack) {
        Some((_, theirs, _)) if theirs != VERSION => Err(Error::Version { ours: VERSION, theirs }),
        _ => Ok(()),
    }
}

pub(super) fn encode_request(request: Request, is_restart: bool) -> Message {
    let side = request.side.map_or(ANY_SIDE, |side| side as u32);
    pack(request.shm_size.unwrap_or(0).to_le_bytes(), side, if is_restart { RESTART } else { 0 })
}

/// The request, and whether it comes from an end that has restarted.
pub(super) fn decode_request(message: &Message) -> (Request, bool) {
    let (size, side, flags) = unpack(message);
    let shm_size = Some(u64::from_le_bytes(size)).filter(|&size| size != 0);
    (Request { side: Side::from_index(side), shm_size }, flags & RESTART != 0)
}

pub(super) fn send_refusal(stream: &UnixStream, refusal: Refusal) -> io::Result<()> {
    let message = match refusal {
        Refusal::Full => pack([0; 8], ANY_SIDE, FULL),
        Refusal::SideTaken(side) => pack([0; 8], side as u32, SIDE_TAKEN),
        Refusal::SizeDiffers { link, .. } => pack(link.to_le_bytes(), ANY_SIDE, SIZE_DIFFERS),
    };
    send(stream, &message, &[])
}

pub(super) fn send_welcome(
    stream: &UnixStream,
    resources: &EndResources,
    listener: BorrowedFd,
) -> io::Result<()> {
    let mut fds = vec![listener, resources.memory.as_fd(), resources.words.0.as_fd()];
    fds.extend(resources.incoming.iter().chain(&resources.outgoing).map(|signal| signal.as_fd()));
    send(stream, &pack(resources.memory.size().to_le_bytes(), resources.side as u32, WELCOME), &fds)
}

/// Checks everything that the peer claims in its answer, and returns this end's resources and the
/// listening socket.
pub(super) fn decode_verdict(
    message: &Message,
    fds: Vec<OwnedFd>,
    request: Request,
) -> Result<(EndResources, OwnedFd), Error> {
    let (size, side, verdict) = unpack(message);
    let size = u64::from_le_bytes(size);
    let side = match (verdict, Side::from_index(side), request.shm_size) {
        (WELCOME, Some(side), _) => side,
        (FULL, ..) => return Err(Refusal::Full.into()),
        (SIDE_TAKEN, Some(side), _) => return Err(Refusal::SideTaken(side).into()),
        (SIZE_DIFFERS, _, Some(asked)) => {
            return Err(Refusal::SizeDiffers { link: size, asked }.into());
        }
        _ => return Err(Error::Protocol("its answer is neither a welcome nor a refusal")),
    };
    if request.side.unwrap_or(side) != side || request.shm_size.unwrap_or(size) != size {
        return Err(Error::Protocol("it offers another side or size than this end asked for"));
    }
    check_shm_size(size)?;

    let Ok::<[_; DESCRIPTORS], _>([listener, memory, words, eventfds @ ..]) = fds.try_into() else {
        return Err(Error::Protocol("it sent the wrong number of descriptors"));
    };
    if sockopt::socket_acceptconn(&listener) != Ok(true) {
        return Err(Error::Protocol("its first descriptor is not a listening socket"));
    }
    let mut eventfds = eventfds.into_iter().map(adopt_eventfd);
    let mut next = || eventfds.next().expect("the descriptors were counted");
    let resources = EndResources {
        side,
        memory: Arc::new(SharedMemory::adopt(memory, size)?),
        words: Arc::new(Words::adopt(words)?),
        incoming: signals(&mut next)?,
        outgoing: signals(&mut next)?,
    };
    Ok((resources, listener))
}

/// Fails unless the process at the other end runs as our user.
pub(super) fn check_user(stream: &UnixStream) -> Result<(), Error> {
    let theirs = sockopt::socket_peercred(stream).context("ask who the peer is")?.uid;
    if theirs == rustix::process::geteuid() {
        Ok(())
    } else {
        Err(Error::OtherUser(theirs.as_raw()))
    }
}

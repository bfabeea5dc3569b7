//! What an impostor at a link's socket, or an ivshmem server, can send.

use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tandem_link::ivshmem::Client;
use tandem_link::{JoinDeadline, Request};
use tandem_os::EventFlag;

use crate::input::Input;

const GREETING: &[u8] = b"TANDEMBX\x01\0\0\0\0\0\0\0";
const WELCOME: &[u8] = b"\0\x10\0\0\0\0\0\0\x01\0\0\0\0\0\0\0";
const ANY_SEAT: &[u8] = b"\0\0\0\0\0\0\0\0\xff\xff\xff\xff\0\0\0\0";
const SEALED: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

fn eventfd() -> OwnedFd {
    rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap()
}

fn memfd(size: u64, seals: SealFlags) -> OwnedFd {
    let fd =
        rustix::fs::memfd_create("fuzz", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&fd, size)
        .and_then(|()| rustix::fs::fcntl_add_seals(&fd, seals))
        .unwrap();
    fd
}

/// Now and then adds, removes or replaces one.
fn spoil_descriptors(input: &mut Input, fds: &mut Vec<OwnedFd>, one_in: usize) {
    while fds.len() < 100 && input.one_in(one_in) {
        let at = input.below(fds.len() + 1);
        let other = match input.below(4) {
            0 => None,
            1 => Some(eventfd()),
            2 => Some(std::io::pipe().unwrap().0.into()),
            _ => Some(memfd(
                input.pick(&[4096, 0, 4097, 1 << 40]),
                input.pick(&[SEALED, SealFlags::GROW]),
            )),
        };
        fds.splice(at..(at + input.below(2)).min(fds.len()), other);
    }
}

type Message = (Vec<u8>, Vec<OwnedFd>);

/// Sends `messages` to whoever `join` connects, hangs up, and says whether the join passed.
fn serve(
    messages: impl FnOnce(&UnixListener) -> Vec<Message>,
    join: impl FnOnce(&Path, JoinDeadline) -> bool + Send,
) -> bool {
    let (folder, stop) =
        (tempfile::tempdir().unwrap(), std::sync::Arc::new(EventFlag::new().unwrap()));
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::scope(|scope| {
        let joiner =
            scope.spawn(|| join(&path, JoinDeadline::new(None, std::slice::from_ref(&stop))));
        let (stream, _) = listener.accept().unwrap();
        for (bytes, fds) in messages(&listener) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
            let (mut control, fds) =
                (SendAncillaryBuffer::new(&mut space), Vec::from_iter(fds.iter().map(AsFd::as_fd)));
            control.push(SendAncillaryMessage::ScmRights(&fds));
            let _ = rustix::net::sendmsg(
                &stream,
                &[IoSlice::new(&bytes)],
                &mut control,
                SendFlags::NOSIGNAL,
            );
        }
        let _ = stream.shutdown(std::net::Shutdown::Write);
        // It hangs up once it has joined or refused. After an end of file it would try again.
        let _ = (&stream).read_to_end(&mut Vec::new());
        stop.raise();
        joiner.join().unwrap()
    })
}

/// Both directions: a newcomer meets an impostor, and an end meets a babbling caller and then a real one.
pub fn link_greeting(bytes: &[u8]) -> bool {
    let input = &mut Input(bytes);
    let (folder, patience) = (tempfile::tempdir().unwrap(), JoinDeadline::new(None, &[]));
    let path = folder.path().join("socket");
    let _end = tandem_link::join(&path, Request::default(), patience).unwrap();
    let (mut caller, mut said) =
        (UnixStream::connect(&path).unwrap(), [GREETING, ANY_SEAT, &[1]].concat());
    input.spoil(&mut said, 2);
    let _ = caller.write_all(&said).and_then(|()| caller.shutdown(std::net::Shutdown::Write));
    let _ = caller.read_to_end(&mut Vec::new());
    drop(tandem_link::join(&path, Request::default(), patience).unwrap());

    let welcome = |listener: &UnixListener| {
        let (mut bytes, mut fds) =
            ([GREETING, WELCOME].concat(), vec![listener.try_clone().unwrap().into()]);
        fds.extend(
            [(); 2].map(|()| memfd(4096, SEALED)).into_iter().chain((0..32).map(|_| eventfd())),
        );
        input.spoil(&mut bytes, 2);
        spoil_descriptors(input, &mut fds, 3);
        let rest = bytes.split_off(input.below(bytes.len() + 1).min(20));
        vec![(bytes, Vec::new()), (rest, fds)]
    };
    serve(welcome, |path, patience| {
        let joined = tandem_link::join(path, Request::default(), patience);
        joined.is_ok_and(|end| {
            end.memory().is_sealed() || unreachable!("it took memory that can shrink")
        })
    })
}

/// A server's stream, with wrong numbers, wrong descriptors and messages that are cut short.
pub fn ivshmem_protocol(bytes: &[u8]) -> bool {
    let input = &mut Input(bytes);
    let stream = |_: &UnixListener| {
        let mut messages = vec![(0i64, None), (1, None), (-1, Some(memfd(4096, SEALED)))];
        messages.extend(
            (0..input.below(12))
                .map(|_| (input.pick(&[0, 1, 2]), (!input.one_in(4)).then(eventfd))),
        );
        let spoil = |(number, fd): (i64, Option<OwnedFd>)| {
            let (mut bytes, mut fds) = (number.to_le_bytes().into(), Vec::from_iter(fd));
            if input.one_in(12) {
                input.spoil(&mut bytes, 1);
            }
            spoil_descriptors(input, &mut fds, 16);
            (bytes, fds)
        };
        messages.into_iter().map(spoil).collect()
    };
    serve(stream, |path, patience| {
        let Ok(client) = Client::join(path, 2, patience) else { return false };
        for peer in client.others() {
            assert!(peer != client.id() && client.doorbell(peer, 2).is_none());
            client.doorbell(peer, 0).inspect(|doorbell| doorbell.raise());
        }
        true
    })
}

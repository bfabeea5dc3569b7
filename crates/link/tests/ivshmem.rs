//! An ivshmem client against what a real server may do.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tandem_link::ivshmem::{Client, Connection};
use tandem_link::{Error, JoinDeadline};
use tandem_os::EventFlag;

struct Server(UnixStream);

impl Server {
    /// A byte at a time, with the descriptor on the fourth.
    fn say(&self, value: i64, fd: Option<BorrowedFd>) {
        for (index, byte) in value.to_le_bytes().into_iter().enumerate() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if index == 3 && fd.is_some() {
                control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
            }
            // A client that has refused is gone.
            let _ = rustix::net::sendmsg(
                &self.0,
                &[IoSlice::new(&[byte])],
                &mut control,
                SendFlags::NOSIGNAL,
            );
            std::thread::yield_now();
        }
    }

    /// The client is peer 7. Its memory is a plain file, as from QEMU's server.
    fn open(&self, size: u64) {
        let memory = tempfile::tempfile().unwrap();
        memory.set_len(size).unwrap();
        self.say(0, None);
        self.say(7, None);
        self.say(-1, Some(memory.as_fd()));
    }

    fn peer(&self, id: i64, vectors: usize) -> Vec<EventFlag> {
        let signals: Vec<_> = (0..vectors).map(|_| EventFlag::new().unwrap()).collect();
        signals.iter().for_each(|signal| self.say(id, Some(signal.as_fd())));
        signals
    }
}

/// Joins with two vectors.
fn join<T>(serve: impl FnOnce(&Server) -> T) -> (Result<Connection, Error>, Server, T) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    std::thread::scope(|scope| {
        let client = scope.spawn(|| Client::join(&path, 2, JoinDeadline::new(None, &[])));
        let server = Server(UnixListener::bind(&path).unwrap().accept().unwrap().0);
        let served = serve(&server);
        (client.join().unwrap(), server, served)
    })
}

fn reaches(client: &Client, peer: u16, signals: &[EventFlag], vector: usize) -> bool {
    client.doorbell(peer, vector).inspect(|doorbell| doorbell.raise()).is_some()
        && signals[vector].take()
}

#[test]
fn split_and_late_messages_other_vector_counts_and_the_servers_death_are_borne() {
    let (client, server, ((), more, own)) =
        join(|server| (server.open(4096), server.peer(65535, 3), server.peer(7, 1)));
    let client = client.unwrap();
    assert_eq!((client.id(), client.memory().size()), (7, 4096));
    assert_eq!([0, 1, 2].map(|vector| reaches(&client, 65535, &more, vector)), [true, true, false]);
    assert!(reaches(&client, 7, &own, 0) && client.doorbell(7, 1).is_none());

    // A ring finds a newcomer at once, whether or not the client's thread has run.
    for _ in 0..100 {
        let newcomer = server.peer(3, 1);
        assert!(reaches(&client, 3, &newcomer, 0));
        server.say(3, None);
        assert_eq!(client.others(), [65535]);
    }
    server.say(9, None);
    drop(server);
    assert!(client.others() == [65535] && reaches(&client, 65535, &more, 1));
}

#[test]
fn a_bad_opening_is_refused_by_name() {
    type Script = fn(&Server);
    let openings: [(Script, &str); 5] = [
        (|server| server.say(1, None), "version 1"),
        (|server| server.open(3 << 20), "3 MiB"),
        (|server| server.open(0), "0 bytes"),
        (|server| [0, 70_000].into_iter().for_each(|value| server.say(value, None)), "ID"),
        (
            |server| [0, 7, -1].into_iter().for_each(|value| server.say(value, None)),
            "shared memory",
        ),
    ];
    for (opening, named) in openings {
        let said = join(opening).0.err().expect("the join should fail").to_string();
        assert!(said.contains(named), "{said}");
    }
}

#[test]
fn a_descriptor_that_is_no_eventfd_is_a_failure() {
    let (client, server, _own) = join(|server| (server.open(4096), server.peer(7, 2)));
    let (client, (sender, failures)) = (client.unwrap(), mpsc::channel());
    client.observe(move |peers| _ = peers.map_err(|error| sender.send(error.to_string())));
    server.say(1, Some(std::io::pipe().unwrap().1.as_fd()));
    assert!(failures.recv_timeout(Duration::from_secs(60)).unwrap().contains("not an eventfd"));
}

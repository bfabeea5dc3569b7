//! `tandem broker`.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use tandem::{ErrorKind, Ivshmem, IvshmemPeer};

use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::puppet::PUPPET;
use crate::support::{PATIENCE, Scratch, assert_has, eventually};

fn broker(scratch: &Scratch, limit: &str, arguments: &[&str]) -> Process {
    let script = format!("{limit} exec \"$0\" broker \"$@\"");
    let mut broker = Process::spawn(
        command("sh", &["-c", &script, TANDEM, &scratch.path("socket")]).args(arguments),
    );
    broker.stderr.until("serving");
    broker
}

/// A client that throws the descriptors away.
struct Bare(UnixStream);

impl Bare {
    fn connect(scratch: &Scratch) -> Self {
        let stream = UnixStream::connect(scratch.path("socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    fn next(&mut self) -> i64 {
        let mut message = [0; 8];
        self.0.read_exact(&mut message).unwrap();
        i64::from_le_bytes(message)
    }

    /// Reads up to its own first vector, and then no more. Returns the others that it heard of.
    fn join(scratch: &Scratch) -> (Self, Vec<i64>) {
        let mut client = Self::connect(scratch);
        let [version, id, memory] = [(); 3].map(|()| client.next());
        assert_eq!([version, memory], [0, -1]);
        let others =
            std::iter::repeat_with(|| client.next()).take_while(|&peer| peer != id).collect();
        (client, others)
    }
}

fn refusal(scratch: &Scratch) -> String {
    let error = IvshmemPeer::join(&Ivshmem::socket(scratch.path("socket"))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LinkRefused, "{error}");
    error.to_string()
}

#[test]
fn it_holds_256_clients_that_have_stopped_reading_and_refuses_the_next() {
    let scratch = Scratch::new();
    let mut broker = broker(&scratch, "", &[]);
    let mut clients = vec![Bare::connect(&scratch)];
    for id in 1..256 {
        let (client, others) = Bare::join(&scratch);
        assert_eq!(others, Vec::from_iter(0..id));
        clients.push(client);
    }
    assert_has(&refusal(&scratch), "256 peers");
    broker.stderr.until("256 peers");

    // The one that never read has missed nothing.
    let heard: Vec<_> = (0..3 + 256).map(|_| clients[0].next()).collect();
    assert_eq!(heard, Vec::from_iter([0, 0, -1].into_iter().chain(0..256)));
    clients.remove(100);
    assert_eq!(clients[0].next(), 100);
    assert_eq!(Bare::join(&scratch).1.len(), 255);
}

#[test]
fn a_thousand_joins_and_leaves_beside_a_stalled_client_leave_it_flat() {
    let scratch = Scratch::new();
    let broker = broker(&scratch, "", &["--vectors", "64"]);
    let _stalled = Bare::join(&scratch);
    let descriptors = || broker.held()[0];
    let at_rest = descriptors();
    let churn = |times| {
        (0..times).for_each(|_| drop(Bare::join(&scratch)));
        // It lets go of a spare one for a moment at each wake-up, so `at_rest` may be one short.
        eventually("its descriptors are back", || descriptors() <= at_rest + 1);
        broker.held()[2]
    };
    let (warm, later) = (churn(50), churn(1000));
    assert!(later <= warm + 64, "{warm} KiB became {later}");
}

#[test]
fn out_of_descriptors_it_says_so_and_goes_on() {
    let scratch = Scratch::new();
    let mut broker = broker(&scratch, "ulimit -n 100;", &["--vectors", "32"]);
    let (mut first, second) = (Bare::join(&scratch).0, Bare::join(&scratch));
    assert_has(&refusal(&scratch), "ulimit -n");
    broker.stderr.until("out of file descriptors");
    // Its own other vectors, and the second's.
    assert_eq!((0..31 + 32).map(|_| first.next()).sum::<i64>(), 32);
    drop(second);
    assert_eq!(first.next(), 1);
    Bare::join(&scratch);
}

#[test]
fn its_socket_and_its_memory_file_are_handled_with_care() {
    let scratch = Scratch::new();
    let (socket, memory) = (scratch.path("socket"), scratch.file("memory", [7; 8192]));
    let start = |more: &[&str]| tandem(&[&["broker", &socket], more].concat());
    start(&["--memory-file", &memory, "--shm", "1M"]).assert_refused(&["8 KiB", "1 MiB"]);
    start(&["--vectors", "65"]).assert_refused(&["not 65"]);
    start(&["--shm", "3M"]).assert_refused(&["3 MiB"]);
    tandem(&["broker", &memory]).assert_refused(&["not a socket"]);

    let killed = broker(&scratch, "", &[]);
    assert_eq!(std::fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    start(&[]).assert_refused(&["another program listens"]);
    drop(killed);
    let broker = broker(&scratch, "", &["--memory-file", &memory]);
    let (peer, mut last) = (IvshmemPeer::join(&Ivshmem::socket(&socket)).unwrap(), [0]);
    peer.read_memory(8191, &mut last).unwrap();
    assert_eq!((peer.shm_bytes(), last), (8192, [7]));
    broker.signal(Signal::SIGTERM);
    broker.finish().assert_status(143);
    assert_eq!(scratch.names(), ["memory"]);
}

#[test]
fn those_who_wait_for_a_peer_fail_when_it_dies() {
    let waiting: [&[&str]; 4] = [
        // The mailbox has no peer either, and must not hide the broker's end.
        &["--kernel", PUPPET, "--mbox-peer", "link", "--ivshmem", "socket", "--wait-peer"],
        &["peer", "socket", "--ivshmem", "send", "0"],
        &["peer", "socket", "--ivshmem", "echo"],
        &["peer", "socket", "--ivshmem", "watch"],
    ];
    for arguments in waiting {
        let scratch = Scratch::new();
        let broker = broker(&scratch, "", &[]);
        let process = Process::spawn(command(TANDEM, arguments).current_dir(scratch.path("")));
        eventually("it has joined", || process.thread_file("tandem-ivshmem", "comm").is_some());
        drop(broker);
        assert_has(&process.finish().assert_status(125).stderr, "the ivshmem server went away");
    }
}

//! `tandem peer`.

use nix::sys::signal::Signal;
use tandem::{HostPeer, Link, Mode};

use crate::support::mailbox::*;
use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::{PATIENCE, Scratch, eventually};

fn peer(socket: &str, arguments: &[&str]) -> Process {
    Process::spawn(command(TANDEM, &["peer", socket]).args(arguments))
}

#[test]
fn echo_acknowledges_and_answers_a_guest() {
    let scratch = Scratch::new();
    let mut end = End::start(&scratch.path("link"), Mode::Both);
    end.set(data(4), 99);
    peer(&scratch.path("link"), &["echo", "--count", "1"]).finish().assert_status(0);
    assert_eq!([end.get(ISTATUS), end.get(TXDONE), end.get(data(4))], [1 << 4, 1 << 4, 99]);
}

#[test]
fn send_gets_its_reply_from_a_peer_that_leaves_at_once() {
    let scratch = Scratch::new();
    for _ in 0..20 {
        let echo = peer(&scratch.path("link"), &["echo", "--count", "1"]);
        let sent = peer(&scratch.path("link"), &["send", "3", "0xcafe", "--reply"]).finish();
        assert_eq!(sent.assert_status(0).text(), "0xcafe\n");
        echo.finish().assert_status(0);
    }
}

#[test]
fn send_fails_if_its_message_is_not_taken() {
    let scratch = Scratch::new();
    let socket = scratch.path("link");
    peer(&socket, &["send", "0", "--timeout", "100ms"]).finish().assert_status(124);
    assert_eq!(scratch.names(), [""; 0]);

    let (deaf, sender) =
        (HostPeer::join(&Link::socket(&socket)).unwrap(), peer(&socket, &["send", "0"]));
    deaf.wait(tandem::Event::Data(0), PATIENCE).unwrap();
    drop(deaf);
    sender.finish().assert_refused(&["the peer left"]);
    tandem(&["peer", &socket, "send", "8"]).assert_refused(&["not 8"]);
}

#[test]
fn watch_prints_events_until_a_signal() {
    let scratch = Scratch::new();
    let mut watcher = peer(&scratch.path("link"), &["watch", "--ack"]);
    let mut end = End::start(&scratch.path("link"), Mode::Simple);
    watcher.stdout.until("attached\n");
    end.set(data(2), 255);
    watcher.stdout.until("data 2 0xff\n");
    eventually("it is acknowledged", || end.get(TXDONE) == 1 << 2);
    end.set(ack(6), 1);
    watcher.stdout.until("tx_done 6\n");
    drop(end);
    watcher.stdout.until("left\n");
    watcher.signal(Signal::SIGINT);
    assert_eq!(watcher.finish().assert_status(130).text(), "");
    assert_eq!(scratch.names(), [""; 0]);
}

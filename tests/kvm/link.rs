//! The link between VMM processes. crates/link has the tests that need no guest.

use nix::sys::signal::Signal;
use tandem::Mode;

use crate::support::mailbox::*;
use crate::support::process::{Process, tandem};
use crate::support::puppet::{PUPPET, Puppet};
use crate::support::{Scratch, eventually};

#[test]
#[ignore = "too slow for the quick tier; scripts/test runs it"]
fn two_hundred_simultaneous_starts_all_link() {
    let scratch = Scratch::new();
    let arguments = ["--mbox-peer", &scratch.path("link"), "--wait-peer", "--memory", "4M"];
    for _ in 0..200 {
        let processes = std::thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| Process::guest(PUPPET, &arguments)))
                .map(|it| it.join().unwrap())
        });
        let mut guests = processes.map(Puppet::ready);
        guests.iter_mut().for_each(|guest| guest.0.signal(Signal::SIGTERM));
        let mut sides = guests.map(|guest| {
            let mailbox = &guest.0.finish().result["mailboxes"][0];
            assert_eq!(mailbox["peer_attachments"], 1);
            mailbox["side"].as_u64().unwrap()
        });
        sides.sort_unstable();
        assert_eq!(sides, [0, 1]);
        assert_eq!(scratch.names(), [""; 0]);
    }
}

/// A message bounces between the two for as long as both live.
fn rally_survives_kills(mode: Mode) {
    let scratch = Scratch::new();
    let join = || {
        let mut end = End::start(&scratch.path("link"), mode);
        end.open([0], 1);
        end.echo();
        end
    };
    let mut ends = [join(), join()];
    ends[0].guest.write(4, ends[0].bars[2], 0x5ead);
    ends[0].ring(5, 0);
    let mut attachments = [1, 1];
    for round in 0..50 {
        // Now the older end, now the younger.
        let (victim, survivor) = (round / 2 % 2, 1 - round / 2 % 2);
        ends[victim].guest.0.signal(Signal::SIGKILL);
        ends[victim] = join();
        ends[victim].ring(5, 0);
        (attachments[victim], attachments[survivor]) = (1, attachments[survivor] + 1);

        for (side, end) in ends.iter_mut().enumerate() {
            let before = end.guest.counts()[0];
            eventually("the traffic resumes", || end.guest.counts()[0] > before + 20);
            end.await_link(attachments[side] << 16 | 1);
            assert_eq!([end.get(CFG) >> 16, end.guest.read(4, end.bars[2])], [side as u64, 0x5ead]);
        }
    }
}

#[test]
fn traffic_resumes_after_sigkill_in_simple() {
    rally_survives_kills(Mode::Simple);
}

#[test]
fn traffic_resumes_after_sigkill_in_receive() {
    rally_survives_kills(Mode::Receive);
}

#[test]
fn traffic_resumes_after_sigkill_in_both() {
    rally_survives_kills(Mode::Both);
}

#[test]
fn a_signal_after_the_link_change_is_held_for_the_newcomer() {
    for mode in crate::support::MODES {
        let (mut survivor, mut victim, scratch) = linked((mode, Mode::Both));
        victim.open_all();
        victim.guest.0.signal(Signal::SIGKILL);
        survivor.await_link(1 << 16);
        survivor.ring(5, 8);
        let mut newcomer = End::start(&scratch.path("link"), Mode::Both);
        newcomer.open_all();
        newcomer.expect(8);
    }
}

#[test]
fn a_third_end_is_refused_and_harms_nothing() {
    let (mut first, mut second, scratch) = linked((Mode::Both, Mode::Both));
    second.open_all();
    let socket = scratch.path("link");
    tandem(&["--kernel", PUPPET, "--mbox-peer", &socket])
        .assert_refused(&[&socket, "already has two ends"]);
    first.ring(5, 0);
    second.expect(0);
    assert_eq!([first.get(LINK), second.get(LINK)], [1 << 16 | 1; 2]);
    assert_eq!(scratch.names(), ["link"]);
}

#[test]
fn a_side_or_size_that_does_not_fit_is_refused_unseen() {
    let scratch = Scratch::new();
    let socket = scratch.path("link");
    let mut first = End::start(&format!("{socket},side=1,shm=64K"), Mode::Both);
    assert_eq!(first.get(CFG) >> 16, 1);
    let refused = |link: &str, more: &[&str]| {
        tandem(&[&["--kernel", PUPPET, "--mbox-peer", link], more].concat())
    };
    refused(&format!("{socket},side=1"), &[]).assert_refused(&["side 1 is taken"]);
    refused(&socket, &["--shm", "1M"]).assert_refused(&["64 KiB", "1 MiB"]);
    refused(&socket, &["--initrd", "/missing"]).assert_refused(&["/missing"]);
    assert_eq!(first.get(LINK), 0);

    let mailbox = &End::start(&socket, Mode::Both).guest.power_off().result["mailboxes"][0];
    assert_eq!([&mailbox["side"], &mailbox["shm_bytes"]], [0, 64 << 10]);
}

#[test]
fn a_ring_of_three_guests_links_in_any_order() {
    let scratch = Scratch::new();
    let processes = [("a", "b"), ("b", "c"), ("c", "a")].map(|(left, right)| {
        let (left, right) = (scratch.path(left), scratch.path(right) + ",mode=simple");
        Process::guest(PUPPET, &["--mbox-peer", &left, "--mbox-peer", &right, "--wait-peer"])
    });
    let mut ends = processes.map(|process| End::of(Puppet::ready(process), 2, Mode::Simple));
    for (word, end) in (10..).zip(&mut ends) {
        assert_eq!(end.get(CFG) >> 8 & 3, 1);
        end.set(data(0), word);
    }
    ends.iter_mut().for_each(|end| end.use_slot(1));
    assert_eq!(ends.map(|mut end| end.get(data(0))), [12, 10, 11]);
}

#[test]
fn the_wait_for_a_peer_ends_with_the_timeout_or_a_signal() {
    let scratch = Scratch::new();
    let arguments = ["--mbox-peer", &scratch.path("link"), "--wait-peer", "--timeout"];
    let finished = Process::guest(PUPPET, &[&arguments[..], &["200ms"]].concat()).finish();
    finished.assert_ended(124, "timeout");
    assert_eq!(finished.text(), "");

    let waiting = Process::guest(PUPPET, &[&arguments[..], &["1h"]].concat());
    eventually("it listens", || scratch.names() == ["link"]);
    waiting.signal(Signal::SIGINT);
    waiting.finish().assert_ended(130, "signal");
    assert_eq!(scratch.names(), [""; 0]);
}

#[test]
fn a_join_that_meets_silence_ends_with_the_timeout_or_a_signal() {
    let scratch = Scratch::new();
    let silent = std::os::unix::net::UnixListener::bind(scratch.path("silent")).unwrap();
    let arguments = ["--mbox-peer", &scratch.path("own"), "--mbox-peer", &scratch.path("silent")];
    let joining = Process::guest(PUPPET, &arguments);
    let _connection = silent.accept().unwrap();
    joining.signal(Signal::SIGTERM);
    joining.finish().assert_ended(143, "signal");
    Process::guest(PUPPET, &[&arguments[..], &["--timeout", "0.2"]].concat())
        .finish()
        .assert_ended(124, "timeout");
    assert_eq!(scratch.names(), ["silent"]);
}

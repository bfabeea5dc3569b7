//! A guest that boots again in the same process.

use std::time::Duration;

use tandem::IvshmemActivity::{Joined, Left};
use tandem::{
    Broker, ErrorKind, Event, Guest, HostPeer, Ivshmem, IvshmemPeer, Link, OnReset, Outcome, State,
};

use crate::support::mailbox::End;
use crate::support::node::{NODE, node};
use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::puppet::{PUPPET, PVPANIC, Puppet, Verb, order, poke};
use crate::support::restarts::restart_under_traffic;
use crate::support::system::Project;
use crate::support::{MODES, PATIENCE, Scratch, assert_has, eventually};

#[test]
fn an_end_restarts_under_traffic_in_each_mode() {
    std::thread::scope(|scope| {
        MODES.map(|mode| _ = scope.spawn(move || restart_under_traffic(mode, 24)))
    });
}

#[test]
fn a_reset_restarts_only_when_asked_to_and_a_crash_never_does() {
    let scratch = Scratch::new();
    let run = |more: &[&str]| {
        let arguments = ["--mbox-peer", &scratch.path("link"), "--cmdline", "boots:3 off"];
        Process::guest(NODE, &[&arguments, more].concat()).finish()
    };
    let restarted = run(&["--on-reset", "Restart"]);
    restarted.assert_ended(0, "poweroff");
    assert_eq!(
        (restarted.text().as_str(), &restarted.result["boots"]),
        ("boot 1\nboot 2\nboot 3\n", &3.into())
    );
    assert!(restarted.result["port_exits"].as_u64() > Some(3 * "boot 1\n".len() as u64));
    run(&[]).assert_ended(0, "reset");
    assert_eq!(scratch.names(), [""; 0]);

    for (orders, outcome) in
        [(poke(PVPANIC), "panic"), (order(Verb::TripleFault, 0, 0, 0), "triple_fault")]
    {
        let mut guest = Puppet::start(&["--on-reset", "restart"]);
        guest.0.send(orders);
        guest.0.finish().assert_ended(123, outcome);
    }
    let endless = ["--on-reset", "restart", "--cmdline", "reset", "--timeout", "300ms"];
    Process::guest(NODE, &endless).finish().assert_ended(124, "timeout");
}

#[test]
fn the_library_restarts_a_guest_whose_peer_keeps_count() {
    for (mode, is_confined) in MODES.into_iter().zip([true, false, true]) {
        let link = Link::local().mode(mode);
        let peer = HostPeer::join(&link).unwrap();
        let builder =
            Guest::builder(NODE).cmdline("boots:0 await:1").link(link).sandbox(is_confined);
        let guest = builder.on_reset(OnReset::End).start().unwrap();
        guest.wait_for("boot 1\n", PATIENCE).unwrap();

        // The old boot never takes this word, and the new one must not.
        guest.pause();
        peer.send(0, 111).unwrap();
        guest.restart().unwrap();
        assert_eq!(
            (guest.state(), peer.attachments(), peer.is_attached()),
            (State::Paused, 2, true)
        );
        assert_eq!(guest.mailboxes().unwrap()[0].registers.istatus, 0);
        assert_eq!(guest.console().last_lines(1), ["boot 1"]);
        guest.resume();
        peer.send(0, 222).unwrap();
        assert_eq!(guest.wait_for("222\n", PATIENCE).unwrap(), "boot 2\nword 222\n");
        peer.wait(Event::TxDone(0), PATIENCE).unwrap();

        assert_eq!((guest.stop(), guest.stats().boots), (Outcome::Stopped, 2));
        assert_eq!(guest.restart().unwrap_err().kind(), ErrorKind::Ended);
    }
}

#[test]
fn both_ends_restart_at_once_and_the_memory_outlives_them() {
    let tables = ["a", "b"]
        .map(|name| node(name, "boots:40 say:done", "on_reset = 'restart'\nexpect = 'done'"));
    let finished =
        Project::new(&format!("{}[link.l]\nguests = ['a', 'b']", tables.concat())).run(&[]);
    let boots = ["a", "b"].map(|name| finished.result["guests"][name]["boots"].as_u64().unwrap());
    // Both count in the same word: one stops at 40, and the other at 41.
    finished.assert_ended(0, "expected");
    assert_eq!(boots[0] + boots[1], 41);
}

#[test]
fn on_ivshmem_a_guest_keeps_its_id_and_its_peers_see_it_leave_and_join() {
    for mode in MODES {
        let scratch = Scratch::new();
        let (socket, control) = (scratch.path("socket"), scratch.path("ctl"));
        let broker = Broker::builder(&socket).start().unwrap();
        let [lower, peer] = [(); 2].map(|()| IvshmemPeer::join(&Ivshmem::socket(&socket)).unwrap());
        let device = format!("{socket},mode={mode}");
        let mut end =
            End::of(Puppet::start(&["--ivshmem", &device, "--control", &control]), 1, mode);
        // A newcomer would get the ID that this frees.
        drop(lower);
        eventually("the peer has heard all, and knows only the guest", || {
            peer.peers() == [2] && peer.next(Duration::ZERO).is_err()
        });

        let restart = |end: &mut End| {
            peer.ring(2, 0).unwrap();
            tandem(&["ctl", &control, "restart"]).assert_status(0);
            end.guest.0.stdout.until("puppet\n");
            end.due = Default::default();
            assert_eq!(end.get(8), 2, "its ID");
            end.open([0], 0);
            end.expect_nothing();
            peer.ring(2, 0).unwrap();
            end.expect_on(0);
            end.mask(0, true);
        };
        peer.write_memory(0, b"kept").unwrap();
        restart(&mut end);
        assert_eq!([(); 2].map(|()| peer.next(PATIENCE).unwrap()), [Left(2), Joined(2)]);
        // Peers go on without their server, and so does one that restarts.
        drop(broker);
        restart(&mut end);
        assert_eq!(end.guest.read(4, end.bars[2]), u64::from(u32::from_le_bytes(*b"kept")));
        end.guest.power_off();
    }
}

#[test]
fn a_watching_peer_prints_each_departure_and_arrival() {
    let scratch = Scratch::new();
    let mut watcher =
        Process::spawn(&mut command(TANDEM, &["peer", &scratch.path("link"), "watch"]));
    eventually("it listens", || scratch.names() == ["link"]);
    let arguments =
        ["--mbox-peer", &scratch.path("link"), "--on-reset", "restart", "--cmdline", "boots:9 off"];
    Process::guest(NODE, &arguments).finish().assert_status(0);
    let expected = "attached\nleft\n".repeat(9);
    assert_eq!(watcher.stdout.bytes(expected.len()), expected.as_bytes());
}

#[test]
fn a_restart_boots_the_file_of_the_start_and_refuses_one_that_was_overwritten() {
    let scratch = Scratch::new();
    let (kernel, control) =
        (scratch.file("kernel", std::fs::read(PUPPET).unwrap()), scratch.path("ctl"));
    let mut guest = Puppet::ready(Process::guest(&kernel, &["--control", &control]));
    std::fs::rename(&kernel, scratch.path("moved")).unwrap();
    scratch.file("kernel", "another file");
    tandem(&["ctl", &control, "restart"]).assert_status(0);
    guest.0.stdout.until("puppet\n");

    scratch.file("moved", "other content");
    tandem(&["ctl", &control, "restart"]).assert_status(125);
    let finished = guest.0.finish();
    finished.assert_ended(125, "failed");
    assert_has(&finished.stderr, "cannot restart: cannot load the kernel");
    assert_has(&finished.stderr, "overwritten");
}

#[test]
fn a_guest_that_waits_for_its_reader_restarts_and_loses_no_output() {
    let guest = Guest::builder(PUPPET).lossless_console(true).start().unwrap();
    guest.type_text(order(Verb::Flood, 0, 0, u64::MAX)).unwrap();
    eventually("the console is full", || guest.vcpu_registers().iter().any(|it| it.is_empty()));
    guest.restart().unwrap();
    let mut all = Vec::new();
    while !all.ends_with(b"puppet\n") || all.len() < 64 << 10 {
        let mut byte = [0];
        std::io::Read::read_exact(&mut guest.console(), &mut byte).unwrap();
        all.extend(byte);
    }
    let flood = &all[7..all.len() - 7];
    assert!(flood.chunks(64).all(|line| flood.starts_with(line)));
}

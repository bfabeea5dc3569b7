//! The firmware kits and `RpmsgPeer`, each against every other that can take the opposite role.

use std::time::{Duration, Instant};

use tandem::{Broker, ErrorKind, Guest, HostPeer, Ivshmem, Link, Mode, Outcome, RpmsgPeer};

use crate::support::process::tandem;
use crate::support::rpmsg::{ECHO, FIRMWARE, ask, built_firmware, exchange, tell, while_echoing};
use crate::support::{MODES, PATIENCE, PROBE, Scratch, assert_has};

/// More than a ring's indices count before they wrap.
const PAST_THE_WRAP: u32 = 70_000;

fn start(firmware: &str, link: &Link, cmdline: &str) -> Guest {
    Guest::builder(firmware)
        .memory_bytes(8 << 20)
        .cmdline(cmdline)
        .link(link.clone())
        .start()
        .unwrap()
}

fn messages_in(mode: Mode) -> u32 {
    if mode == Mode::Both { PAST_THE_WRAP } else { 2000 }
}

fn serves_both_hosts(firmware: &str) {
    for mode in MODES {
        let link = Link::local().mode(mode);
        let remote = start(firmware, &link, "");
        exchange(&RpmsgPeer::host(&link).unwrap(), messages_in(mode));
        // The remote goes on, and finds that another host has come.
        let host = start(FIRMWARE, &link, &messages_in(mode).to_string());
        host.wait_for("PASS", PATIENCE).unwrap();
        assert_eq!(remote.console().last_lines(5), ["serving"]);
    }
}

fn outlives_restarts_and_corruption(firmware: &str) {
    let link = Link::local();
    let (remote, host) = (start(firmware, &link, ""), RpmsgPeer::host(&link).unwrap());
    for connections in 1..20 {
        host.wait_for_connection(connections, PATIENCE).unwrap();
        ask(&host, b"hello");
        remote.restart().unwrap();
    }
    host.wait_for_connection(20, PATIENCE).unwrap();
    ask(&host, b"hello");

    // This is the index of the ring towards the remote. Its address is in the table.
    let mut address = [0; 4];
    let entry = if firmware == FIRMWARE { 72 } else { 68 };
    drop(host);
    let vandal = HostPeer::join(&link).unwrap();
    vandal.read_memory(entry, &mut address).unwrap();
    vandal.write_memory(u32::from_le_bytes(address) as usize + 16 * 32 + 2, &[0xff, 0x7f]).unwrap();
    vandal.signal(tandem::Event::Data(7)).unwrap();
    remote.wait_for("corrupt\n", PATIENCE).unwrap();
    drop(vandal);
    ask(&RpmsgPeer::host(&link).unwrap(), b"a new host mends it");
}

fn ends_as_told(firmware: &str) {
    for (command, outcome, text) in [
        (b"cmdp", Outcome::PoweredOff, "PASS"),
        (b"cmdx", Outcome::DebugExit(1), "as asked"),
        (b"cmdf", Outcome::Panicked, "vector 0xe, error code 0x6, address 0xdead00000"),
    ] {
        let link = Link::local();
        let (remote, host) = (start(firmware, &link, ""), RpmsgPeer::host(&link).unwrap());
        ask(&host, b"hello");
        let began = Instant::now();
        ask(&host, b"cmds");
        assert!(began.elapsed() >= Duration::from_millis(49), "the timer has fired early");
        tell(&host, command);
        assert_eq!(remote.wait_timeout(PATIENCE), Some(outcome));
        assert_has(&remote.console().last_lines(5).join("\n"), text);
    }
}

fn has_its_faults_named(firmware: &str) {
    for (command, words) in
        [(b"cmdn", [", a null pointer", "obey"]), (b"cmdo", [", a stack overflow", "recurse"])]
    {
        let link = Link::local();
        let (remote, host) = (start(firmware, &link, ""), RpmsgPeer::host(&link).unwrap());
        tell(&host, command);
        assert_eq!(remote.wait_timeout(PATIENCE), Some(Outcome::Panicked));
        words.iter().for_each(|part| assert_has(&remote.post_mortem().unwrap(), part));
    }
}

fn has_a_queue(firmware: &str) {
    let link = Link::local();
    let (_remote, host) = (start(firmware, &link, ""), RpmsgPeer::host(&link).unwrap());
    tell(&host, b"cmdq");
    drop(host);
    let peer = HostPeer::join(&link).unwrap();
    let mut queue = peer.queue(5).unwrap();
    queue.send(b"by queue", PATIENCE).unwrap();
    assert_eq!(queue.receive(&mut [0; 64], PATIENCE).unwrap(), b"by queue");
}

macro_rules! on_both_kits {
    ($($test:ident),*) => {
        mod c {
            $(#[test] fn $test() { super::$test(super::FIRMWARE) })*
        }
        mod rust {
            $(
                #[test]
                #[ignore = "needs the Rust firmware; scripts/test runs it"]
                fn $test() { super::$test(&super::built_firmware("rust.elf")) }
            )*
        }
    };
}

on_both_kits!(
    serves_both_hosts,
    outlives_restarts_and_corruption,
    ends_as_told,
    has_its_faults_named,
    has_a_queue
);

#[test]
fn the_peer_serves_both_hosts() {
    let link = Link::local();
    let remote = RpmsgPeer::remote(&link).unwrap();
    while_echoing(&remote, || {
        exchange(&RpmsgPeer::host(&link).unwrap(), PAST_THE_WRAP);
        start(FIRMWARE, &link, &PAST_THE_WRAP.to_string()).wait_for("PASS", PATIENCE).unwrap();
    });
}

#[test]
fn a_service_can_move_and_end() {
    let link = Link::local();
    let (host, remote) = (RpmsgPeer::host(&link).unwrap(), RpmsgPeer::remote(&link).unwrap());
    let services = || {
        remote.send(1, 2, b"", PATIENCE).and_then(|()| host.receive(2, PATIENCE)).unwrap();
        Vec::from_iter(host.services())
    };
    remote.announce("a", 1).and(remote.announce("b", 2)).unwrap();
    assert_eq!(services(), [("a".into(), 1), ("b".into(), 2)]);
    remote.announce("a", 3).and(remote.withdraw("b")).unwrap();
    assert_eq!(services(), [("a".into(), 3)]);
    assert_eq!(remote.send(1, 2, &[0; 497], PATIENCE).unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn zephyrs_layout_has_its_fixed_places_and_any_address() {
    const ADDRESS: u64 = 0x7654_3000;
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).shm_bytes(1 << 20).start().unwrap();
    let server = Ivshmem::socket(scratch.path("socket"));
    let host = RpmsgPeer::zephyr_host(&server, ADDRESS).unwrap();
    let remote = RpmsgPeer::zephyr_remote(&server).unwrap();
    while_echoing(&remote, || exchange(&host, 3000));
    assert_eq!(host.services()["rpmsg-raw"], ECHO);

    let onlooker = tandem::IvshmemPeer::join(&server).unwrap();
    let number = |offset| {
        let mut bytes = [0; 8];
        onlooker.read_memory(offset, &mut bytes).map(|()| u64::from_le_bytes(bytes)).unwrap()
    };
    let [status, to_host, to_remote] = [0, (1 << 20) - 0x800, (1 << 20) - 0x400].map(number);
    assert_eq!((status & 4, to_host, to_remote), (4, ADDRESS + 0x400, ADDRESS + 0x400 + 16 * 512));
}

#[test]
fn bad_firmware_is_refused_with_the_cause() {
    let (scratch, good) = (Scratch::new(), std::fs::read(FIRMWARE).unwrap());
    let replace = |old: &[u8], new: &[u8]| {
        let at = good.windows(old.len()).position(|it| it == old).unwrap();
        [&good[..at], new, &good[at + new.len()..]].concat()
    };
    for (bytes, cause) in [
        (good[..good.len() / 2].into(), "truncated"),
        (good[..good.len() - 1].into(), "truncated"),
        (b"#!/bin/sh".into(), "not an ELF file"),
        (replace(b"\x02\0\x3e\0", b"\x02\0\x28\0"), "32-bit ARM"),
        (replace(b".resource_table", b".other"), "no resource table"),
        (replace(b"\x01\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\x18", b"\x02"), "version is not 1"),
        (std::fs::read(PROBE).unwrap(), "too large"),
    ] {
        let option = scratch.file("bad.elf", bytes) + ",memory=2M";
        tandem(&["--remoteproc", &option]).assert_refused(&["bad.elf", cause]);
    }
    tandem(&["--remoteproc", &format!("{FIRMWARE},memory=3M")]).assert_refused(&["power of two"]);
    tandem(&["--kernel", PROBE, "--remoteproc", FIRMWARE]).assert_refused(&["not Linux"]);
}

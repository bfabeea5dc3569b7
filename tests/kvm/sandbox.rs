//! The sandbox, against code that has taken over a thread of the VMM.

use std::process::Command;

use tandem::{Broker, Host, Ivshmem, IvshmemPeer, Link, Vm};

use crate::support::process::{Process, TANDEM, command, library_to_preload};
use crate::support::puppet::{PUPPET, Puppet};
use crate::support::slow_server::SlowServer;
use crate::support::{PATIENCE, Scratch, assert_has, eventually};

const THREADS: [&str; 4] = ["main", "signals", "events", "vcpu"];

fn intruder(scratch: &Scratch, thread: &str) -> impl Fn(&mut Command) + use<> {
    let (library, thread) = (library_to_preload(scratch, "intruder"), thread.to_owned());
    move |command| _ = command.env("LD_PRELOAD", &library).env("INTRUDE_AT", &thread)
}

/// The name and the number of filters of each thread that is no worker of KVM's.
fn filters(pid: u32) -> Vec<(String, u32)> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
    let field = |status: &str, name| {
        status.lines().find_map(|it| it.strip_prefix(name)).unwrap().trim().to_owned()
    };
    let threads =
        statuses.map(|it| (field(&it, "Name:"), field(&it, "Seccomp_filters:").parse().unwrap()));
    threads.filter(|(name, _)| !name.starts_with("kvm-")).collect()
}

/// Those of a container around the tests.
fn inherited_filters() -> u32 {
    filters(std::process::id())[0].1
}

#[test]
fn a_forbidden_call_on_any_thread_ends_the_run_by_name_and_leaves_nothing() {
    let (scratch, sockets) = (Scratch::new(), Scratch::new());
    for thread in THREADS {
        let link = ["--mbox-peer", &sockets.path("link"), "--control", &sockets.path("control")];
        let finished = Process::guest_with(PUPPET, &link, intruder(&scratch, thread)).finish();
        finished.assert_ended(125, "failed");
        assert_has(&finished.stderr, "intruder: Operation not permitted");
        assert_eq!(finished.result["message"], "the sandbox stopped the system call fork");
        assert_eq!(sockets.names(), [""; 0]);
    }
    let waiting = ["--mbox-peer", &sockets.path("link"), "--wait-peer"];
    let finished = Process::guest_with(PUPPET, &waiting, intruder(&scratch, "signals")).finish();
    finished.assert_ended(125, "failed");
    let (socket, pair) = (sockets.path("socket"), ["pair", "--kernel", PUPPET]);
    for arguments in [&["broker", &socket][..], &pair] {
        let mut other = command(TANDEM, arguments);
        intruder(&scratch, "signals")(&mut other);
        assert_has(
            &Process::spawn(&mut other).finish().assert_status(125).stderr,
            "system call fork",
        );
    }
    assert_eq!(sockets.names(), [""; 0]);
}

#[test]
fn a_forbidden_call_ends_a_run_whose_thread_cannot_be_stopped() {
    let scratch = Scratch::new();
    let processes = ["main", "events", "vcpu"].map(|thread| {
        let intrude = intruder(&scratch, thread);
        Process::guest_with(PUPPET, &[], |command| intrude(command.env("INTRUDE_FOR_GOOD", "")))
    });
    for process in processes {
        let message = "tandem: the sandbox stopped the system call fork, and the run did not end";
        assert_has(&process.finish().assert_status(125).stderr, message);
    }
}

#[test]
fn no_thread_opens_a_file_that_no_option_names_unless_the_sandbox_is_off() {
    let scratch = Scratch::new();
    let secret = scratch.file("secret", "");
    let attempt = |thread, arguments: &[&str]| {
        let intrude = intruder(&scratch, thread);
        let adjust = |command: &mut Command| intrude(command.env("INTRUDE_FILE", &secret));
        let mut process = Process::guest_with(PUPPET, arguments, adjust);
        process.stderr.until("intruder: ");
        process.stderr.until("\n")
    };
    let has_landlock =
        Host::probe().unwrap().capabilities.iter().any(|it| it.name == "Landlock" && it.present);
    for thread in THREADS {
        assert_eq!(attempt(thread, &[]) != "done", has_landlock || thread == "vcpu", "{thread}");
        assert_eq!(attempt(thread, &["--no-sandbox"]), "done");
    }
}

#[test]
fn every_thread_has_a_filter_and_those_that_meet_guest_or_peer_have_more() {
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("server")).start().unwrap();
    let [link, server, control, trace] =
        ["link", "server", "control", "trace"].map(|it| scratch.path(it));
    let links =
        ["--mbox-peer", &link, "--ivshmem", &server, "--control", &control, "--trace", &trace];
    let puppet = Puppet::start(&[&links[..], &["--share", &scratch.path("")]].concat());
    // The guest can print before the last thread has started.
    for name in ["tandem-vcpu0", "tandem-events", "tandem-link", "tandem-ivshmem", "tandem-9p"] {
        let is_confined = |it: &(String, u32)| it.0 == name && it.1 > inherited_filters() + 1;
        eventually(&format!("{name} is confined"), || {
            filters(puppet.0.child.id()).iter().any(is_confined)
        });
    }
    let threads = filters(puppet.0.child.id());
    assert!(threads.iter().all(|it| it.1 > inherited_filters()), "{threads:?}");
    puppet.power_off();
}

/// The thread that follows the server then wires the vector up, which the main thread usually does.
#[test]
fn an_ivshmem_vector_that_comes_after_the_start_is_no_violation() {
    for mode in crate::support::MODES {
        let scratch = Scratch::new();
        let listener = std::os::unix::net::UnixListener::bind(scratch.path("server")).unwrap();
        let device = format!("{},vectors=2,mode={mode}", scratch.path("server"));
        let process = Process::guest(PUPPET, &["--ivshmem", &device]);
        let server = SlowServer::accept(&listener);
        let mut end = crate::support::mailbox::End::of(Puppet::ready(process), 1, mode);
        server.send_vector(1);
        // A doorbell for a vector that is not known yet reads the server's socket first.
        end.guest.write(4, end.bars[0] + 12, 1);
        end.guest.power_off();
    }
}

#[test]
fn the_library_confines_its_own_threads_and_never_the_callers() {
    let scratch = Scratch::new();
    let guest = Vm::builder(PUPPET).cpus(13).link(Link::socket(scratch.path("link")));
    let vm = guest.sandbox(true).start().unwrap();
    vm.wait_for("puppet", PATIENCE).unwrap();
    let is_confined = |it: &(String, u32)| it.0 == "tandem-vcpu12" && it.1 > inherited_filters();
    eventually("the last vCPU is confined", || filters(std::process::id()).iter().any(is_confined));
    assert!(Command::new("true").status().unwrap().success());
    assert_eq!(vm.stop(), tandem::Outcome::Stopped);
    assert_eq!(scratch.names(), [""; 0]);

    let broker = Broker::builder(scratch.path("server")).sandbox(true).start().unwrap();
    let peers =
        [(); 2].map(|()| IvshmemPeer::join(&Ivshmem::socket(scratch.path("server"))).unwrap());
    assert_eq!(peers[1].peers(), [0]);
    broker.confinement().unwrap().check().unwrap();
}

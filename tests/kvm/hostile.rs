//! A guest and a peer that misbehave, and a host that runs out of things. crates/link/tests has the
//! peers that misbehave while they join.

use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use tandem::{Broker, Mode};
use tandem_link::{Event, JoinDeadline, Membership, Request};

use crate::support::mailbox::End;
use crate::support::process::{Finished, Process, TANDEM, command, tandem};
use crate::support::puppet::{POWER_OFF, PUPPET, Verb, poke};
use crate::support::{MODES, Scratch, assert_has, eventually, while_repeating};

const RANDOM_ACCESS: &str = concat!(env!("OUT_DIR"), "/random_access.elf");

fn join(path: &str) -> Membership {
    tandem_link::join(path.as_ref(), Default::default(), JoinDeadline::new(None, &[])).unwrap()
}

/// Raises every event again and again for as long as `work` takes.
fn under_a_flood<T>(peer: &Membership, work: impl FnOnce() -> T) -> T {
    let flood = || {
        Event::all().for_each(|event| peer.peer().signal(event).raise());
        std::thread::yield_now();
    };
    while_repeating(flood, work)
}

fn access_at_random(mode: Mode, more: &[&str], end: impl FnOnce(&mut Process)) -> Finished {
    let (scratch, shared) = (Scratch::new(), Scratch::new());
    let [link, server] = ["link", "server"].map(|name| scratch.path(name));
    let _broker = Broker::builder(&server).shm_bytes(4096).vectors(4).start().unwrap();
    let request = Request { shm_size: Some(4096), side: None };
    let peer = tandem_link::join(link.as_ref(), request, JoinDeadline::new(None, &[])).unwrap();
    let (mode, ivshmem, share) = (mode.to_string(), server + ",vectors=4", shared.path("") + ":ro");
    let devices = [
        "--cpus",
        "4",
        "--mode",
        &mode,
        "--mbox-peer",
        &link,
        "--ivshmem",
        &ivshmem,
        "--share",
        &share,
    ];
    let mut guest = Process::guest(RANDOM_ACCESS, &[&devices, more].concat());
    under_a_flood(&peer, || {
        end(&mut guest);
        guest.finish()
    })
}

/// A timeout that passes during the set-up shows nothing, and a busy host can make the set-up
/// long. So this tries longer ones, until one ends a guest that has run beside its peer.
#[track_caller]
fn times_out_while_it_runs(run: impl Fn(&str) -> Finished) {
    let guest_ran = |timeout| {
        let finished = run(timeout);
        finished.assert_ended(124, "timeout");
        let result = &finished.result;
        result["port_exits"].as_u64() > Some(0) && result["mailboxes"][0]["peer_attached"] == true
    };
    assert!(["0.5", "4", "30"].into_iter().any(guest_ran), "no guest ran before its timeout");
}

#[test]
fn the_vmm_outlives_random_accesses_from_four_vcpus_and_says_nothing_of_them() {
    for mode in MODES {
        let finished = access_at_random(mode, &[], |guest| {
            guest.stdout.until("survived\n");
            guest.signal(Signal::SIGTERM);
        });
        finished.assert_ended(143, "signal");
        assert_eq!(finished.stderr, "tandem: ended by SIGTERM\n");
        let sent = &finished.result["mailboxes"][0]["signals_sent_by_vmm"];
        assert!(mode == Mode::Both || sent.as_u64() > Some(0), "no access reached the mailbox");
    }
    times_out_while_it_runs(|timeout| {
        access_at_random(Mode::Both, &["--timeout", timeout], |_| {})
    });
}

#[test]
fn a_flood_of_signals_leaves_the_guest_running_and_the_timeout_in_force() {
    for mode in MODES {
        let scratch = Scratch::new();
        let peer = join(&scratch.path("link"));
        let mut end = End::start(&scratch.path("link"), mode);
        end.open([0], 1);
        under_a_flood(&peer, || {
            eventually("interrupts come", || end.guest.counts()[0] > 0);
            end.guest.0.signal(Signal::SIGTERM);
            assert_eq!(end.guest.0.finish().stderr, "tandem: ended by SIGTERM\n");
            let (link, mode) = (scratch.path("link"), mode.to_string());
            times_out_while_it_runs(|timeout| {
                let arguments = ["--mbox-peer", &link, "--mode", &mode, "--timeout", timeout];
                Process::guest(PUPPET, &arguments).finish()
            });
        });
    }
}

/// An eventfd's `count` in hexadecimal, or its `id`, which is the same in every process.
fn eventfd_field(pid: u32, fd: i32, field: &str) -> Option<String> {
    let info = std::fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).ok()?;
    let value = info.lines().find_map(|line| line.strip_prefix(&format!("eventfd-{field}:")))?;
    Some(value.trim().into())
}

/// Whether a thread of `vmm` sleeps in a write to the eventfd with this `id`.
fn is_blocked_writing(vmm: &Process, id: &str) -> bool {
    let pid = vmm.child.id();
    let written_eventfd = |thread: std::fs::DirEntry| {
        // The file has the number of the call and its arguments, or else the word "running".
        let call = std::fs::read_to_string(thread.path().join("syscall")).ok()?;
        let arguments = call.strip_prefix(&format!("{} 0x", nix::libc::SYS_write))?;
        let fd = i32::from_str_radix(arguments.split(' ').next()?, 16).ok()?;
        eventfd_field(pid, fd, "id")
    };
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.flatten().filter_map(written_eventfd).any(|written| written == id)
}

#[test]
fn full_counters_and_blocking_flags_on_every_eventfd_stop_neither_delivery_nor_a_stop() {
    for mode in MODES {
        let scratch = Scratch::new();
        let mut end = End::start(&scratch.path("link"), mode);
        let peer = join(&scratch.path("link"));
        for event in Event::all() {
            for signal in [peer.incoming(event), peer.peer().signal(event)] {
                let mut eventfd = std::fs::File::from(signal.as_fd().try_clone_to_owned().unwrap());
                eventfd.write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
                fcntl(eventfd, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
            }
        }
        end.open([0], 1);
        eventually("the held event comes", || end.guest.counts()[0] > 0);

        // The stop must come after the guest's ring has met the full counter.
        let doorbell = peer.incoming(Event::Data(0)).as_fd().as_raw_fd();
        let about_doorbell = |field| eventfd_field(std::process::id(), doorbell, field).unwrap();
        assert_eq!(about_doorbell("count"), "fffffffffffffffe");
        end.guest.begin(Verb::Ping, end.bars[5], 1000);
        if mode == Mode::Both {
            // KVM rings an ioeventfd without waiting, and the counter overflows.
            eventually("KVM rings", || about_doorbell("count") == "ffffffffffffffff");
        } else {
            let id = about_doorbell("id");
            eventually("the VMM blocks in its ring", || is_blocked_writing(&end.guest.0, &id));
        }
        end.guest.0.signal(Signal::SIGTERM);
        end.guest.0.finish().assert_ended(143, "signal");
    }
}

fn limited(limit: &str, arguments: &[&str]) -> Finished {
    let script = format!("ulimit {limit}; exec \"$@\"");
    let mut process =
        Process::spawn(&mut command("bash", &[&["-c", &script, "-", TANDEM], arguments].concat()));
    // It may have refused already.
    let _ = process.child.stdin.take().unwrap().write_all(&poke(POWER_OFF));
    process.finish()
}

#[test]
fn with_any_number_of_descriptors_it_runs_or_names_the_lack_and_leaves_nothing() {
    let (scratch, shared) = (Scratch::new(), Scratch::new());
    let [link, control, share] = [scratch.path("link"), scratch.path("control"), shared.path("")];
    let arguments =
        ["--kernel", PUPPET, "--mbox-peer", &link, "--control", &control, "--share", &share];
    let is_refused = |count: &u32| {
        let finished = limited(&format!("-n {count}"), &arguments);
        assert_eq!(scratch.names(), [""; 0], "with {count}: {}", finished.stderr);
        if finished.status != Some(0) {
            assert_has(&finished.assert_status(125).stderr.to_lowercase(), "too many open files");
        }
        finished.status != Some(0)
    };
    assert!((30..100).contains(&(4..200).take_while(is_refused).count()));
}

#[test]
fn a_lack_of_memory_or_of_disk_is_named_and_leaves_nothing() {
    let scratch = Scratch::new();
    let guest = ["--kernel", PUPPET, "--mbox-peer", &scratch.path("link")];
    limited("-v 1000000", &[&guest[..], &["--memory", "2G"]].concat())
        .assert_refused(&["guest's memory", "Cannot allocate"]);
    limited("-v 1000000", &[&guest[..], &["--shm", "2G"]].concat())
        .assert_refused(&["shared memory", "Cannot allocate"]);
    limited("-f 100", &guest).assert_refused(&["shared memory", "File too large"]);
    let full = limited("-c 0", &[&guest[..], &["--result", "/dev/full"]].concat());
    assert_has(&full.assert_status(125).stderr, "cannot write /dev/full: No space left");
    assert_eq!(scratch.names(), [""; 0]);
    let logs = Scratch::new();
    std::os::unix::fs::symlink("/dev/full", logs.path("a.log")).unwrap();
    let pair = tandem(&["pair", "--kernel", PUPPET, "--log-dir", &logs.path("")]);
    assert_has(&pair.assert_status(125).stderr, "a.log: No space left");
}

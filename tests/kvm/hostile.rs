//! A guest and a peer that misbehave, and a host that runs out of things. crates/link/tests has the
//! peers that misbehave while they join.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use tandem::{Broker, Mode};
use tandem_link::{Event, JoinDeadline, Membership, Request};

use crate::support::mailbox::End;
use crate::support::process::{Finished, Process, TANDEM, command, tandem};
use crate::support::puppet::{POWER_OFF, PUPPET, poke};
use crate::support::{MODES, Scratch, assert_has, eventually};

const CHAOS: &str = concat!(env!("OUT_DIR"), "/chaos.elf");

fn join(path: &str) -> Membership {
    tandem_link::join(path.as_ref(), Default::default(), JoinDeadline::new(None, &[])).unwrap()
}

/// Raises every event again and again for as long as `work` takes.
fn under_a_flood<T>(peer: &Membership, work: impl FnOnce() -> T) -> T {
    struct Over<'a>(&'a AtomicBool);
    impl Drop for Over<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                Event::all().for_each(|event| peer.peer().signal(event).raise());
                std::thread::yield_now();
            }
        });
        let _over = Over(&is_over);
        work()
    })
}

fn chaos(mode: Mode, more: &[&str], end: impl FnOnce(&mut Process)) -> Finished {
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
    let mut guest = Process::guest(CHAOS, &[&devices, more].concat());
    under_a_flood(&peer, || {
        end(&mut guest);
        guest.finish()
    })
}

#[test]
fn the_vmm_outlives_random_accesses_from_four_vcpus_and_says_nothing_of_them() {
    for mode in MODES {
        let finished = chaos(mode, &[], |guest| {
            guest.stdout.until("survived\n");
            guest.signal(Signal::SIGTERM);
        });
        finished.assert_ended(143, "signal");
        assert_eq!(finished.stderr, "tandem: ended by SIGTERM\n");
        let sent = &finished.result["mailboxes"][0]["signals_sent_by_vmm"];
        assert!(mode == Mode::Both || sent.as_u64() > Some(0), "no access reached the mailbox");
    }
    chaos(Mode::Both, &["--timeout", "0.5"], |_| {}).assert_ended(124, "timeout");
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
            let arguments = [
                "--mbox-peer",
                &scratch.path("link"),
                "--mode",
                &mode.to_string(),
                "--timeout",
                "0.2",
            ];
            Process::guest(PUPPET, &arguments).finish().assert_ended(124, "timeout");
        });
    }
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
        end.guest.begin(crate::support::puppet::Verb::Ping, end.bars[5], 1000);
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

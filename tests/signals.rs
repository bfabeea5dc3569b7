//! A binary of its own, since it changes how the whole process takes signals.

mod support;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use nix::libc;
use support::puppet::PUPPET;
use support::{MODES, PATIENCE, Scratch, probe_pair, while_repeating};
use tandem::{HostPeer, Link, Mode, Outcome, Vm};

static TAKEN: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(_: libc::c_int) {
    TAKEN.fetch_add(1, SeqCst);
}

/// Installs `count`, without SA_RESTART, and returns the handler that was there.
fn install(signal: libc::c_int) -> libc::sighandler_t {
    // SAFETY: zeroes are a valid action, and `count` touches only an atomic.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        new.sa_sigaction = count as *const () as libc::sighandler_t;
        assert_eq!(libc::sigaction(signal, &new, &mut old), 0);
        old.sa_sigaction
    }
}

fn signal_every_thread() {
    for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
        let thread: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: the call takes no pointers, and reaches only this process's threads.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
    }
}

fn run_guests(mode: Mode) {
    for _ in 0..3 {
        probe_pair([mode; 2], 100);
        let scratch = Scratch::new();
        let link = Link::socket(scratch.path("link"));
        let vm = Vm::builder(PUPPET).link(link.clone()).start().unwrap();
        HostPeer::join(&link).unwrap().wait_attached(PATIENCE).unwrap();
        assert_eq!(vm.stop(), Outcome::Stopped);
    }
}

#[test]
fn guests_in_parallel_threads_survive_the_programs_own_signals() {
    let own = [libc::SIGUSR1, libc::SIGINT, libc::SIGTERM, libc::SIGRTMIN(), libc::SIGRTMIN() + 7];
    own.iter().for_each(|&signal| _ = install(signal));
    let disturb = || {
        signal_every_thread();
        std::thread::sleep(std::time::Duration::from_millis(5));
    };
    while_repeating(disturb, || {
        std::thread::scope(|scope| {
            for mode in MODES.repeat(2) {
                scope.spawn(move || run_guests(mode));
            }
        });
    });
    assert!(TAKEN.load(SeqCst) > 100);
    assert!(own.iter().all(|&signal| install(signal) == count as *const () as libc::sighandler_t));
}

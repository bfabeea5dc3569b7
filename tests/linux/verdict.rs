//! A system's verdict counts what its kernels have found, up to the moment at which it ends.

use std::time::Duration;

use tandem::{Builder, FindingKind, Guest, Outcome, Share, System};

use crate::exec::NO_VIRTIO_CONSOLE;
use crate::findings::TEA;
use crate::support::{PATIENCE, Scratch, eventually, prepared};

/// A guest that starts in a share with faulty.ko, and whose console shows no warning.
fn quiet_guest() -> Builder {
    Guest::builder(prepared("GUEST")).cmdline("quiet").share(Share::new(prepared("FAULTY")))
}

/// Starts `guests` beside a process that passes when `meanwhile` calls the function that it is given.
fn outcome_of<const N: usize>(
    guests: [Builder; N],
    meanwhile: impl FnOnce([&Guest; N], &dyn Fn()),
) -> Outcome {
    let scratch = Scratch::new();
    let fifo = scratch.path("fifo");
    nix::unistd::mkfifo(&*fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = tandem::Process::new(["cat", &fifo]).expect_status(0);
    let mut builder = System::builder().timeout(2 * PATIENCE).process("reader", reader);
    for (index, guest) in guests.into_iter().enumerate() {
        builder = builder.guest(format!("g{index}"), guest);
    }
    let system = builder.start().unwrap();
    let guests = std::array::from_fn(|index| system.guest(&format!("g{index}")).unwrap());
    meanwhile(guests, &|| std::fs::write(&fifo, "").unwrap());
    system.wait().outcome
}

#[track_caller]
fn assert_found(outcome: &Outcome, evidence: &str) {
    assert!(matches!(outcome, Outcome::Found(it) if it.report.contains(evidence)), "{outcome:?}");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_counts_a_warning_of_a_guest_that_has_crashed_as_expected() {
    let outcome = outcome_of([quiet_guest().expect_status(123)], |[guest], pass| {
        guest.run("insmod faulty.ko on_load=warn", PATIENCE).unwrap_err();
        guest.run("echo c >/proc/sysrq-trigger", PATIENCE).unwrap_err();
        guest.wait();
        pass();
    });
    assert_found(&outcome, TEA);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_counts_a_warning_that_comes_while_another_guest_is_checked() {
    let guests = [quiet_guest().allow(FindingKind::TestFailed), quiet_guest()];
    let outcome = outcome_of(guests, |[early, late], pass| {
        early.run("insmod faulty.ko on_load=ktap on_unload=warn", PATIENCE).unwrap();
        std::thread::scope(|scope| {
            // A guest's check waits for its command.
            scope.spawn(move || late.run("echo held >/dev/console; sleep 1000", PATIENCE));
            late.wait_for("held", PATIENCE).unwrap();
            pass();
            // The cases in the kernel's log appear with the check.
            eventually("the first guest is checked", || !early.test_results().is_empty());
            early.run("rmmod faulty", PATIENCE).unwrap_err();
        });
    });
    assert_found(&outcome, TEA);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_is_no_pass_for_a_kernel_whose_channel_is_garbled() {
    let outcome = outcome_of([quiet_guest().cmdline(NO_VIRTIO_CONSOLE)], |[guest], pass| {
        guest.run("mknod /tty c 4 65; echo this is no frame >/tty", PATIENCE).unwrap_err();
        pass();
    });
    assert_found(&outcome, "cannot be checked");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_is_no_pass_without_an_agent_unless_the_console_shows_the_log() {
    let other_init = Guest::builder(prepared("GUEST")).cmdline("rdinit=/bin/sh");
    let quiet = other_init.clone().cmdline("quiet").boot_timeout(Duration::from_millis(1));
    assert_found(&outcome_of([quiet], |_, pass| pass()), "without `quiet`");
    let verbose = other_init.boot_timeout(PATIENCE);
    assert_eq!(outcome_of([verbose], |_, pass| pass()), Outcome::Expected);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_is_a_pass_for_a_guest_that_hangs_as_expected() {
    let guest = quiet_guest().timeout(Duration::from_secs(1)).expect_status(124);
    let verdict = System::builder().guest("g", guest).run().unwrap();
    assert!(verdict.passed(), "{verdict}");
}

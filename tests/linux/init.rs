//! What the guest's init gives a test, and what it makes of the kernel's command line.

use std::time::{Instant, SystemTime};

use tandem::Guest;

use crate::support::process::Process;
use crate::support::{PATIENCE, assert_has, prepared};

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_test_finds_the_hosts_time_and_what_any_small_linux_has() {
    let guest =
        Guest::builder(prepared("GUEST")).cmdline("quiet nokaslr unheard-of").start().unwrap();
    assert_clock_is_within_50_ms_of_ours(&guest);
    for (command, expected) in [
        ("echo in | cat /dev/stdin >/dev/stdout", "in"),
        ("{ echo err >/dev/stderr; } 2>&1; echo fd >/dev/fd/1", "err\nfd"),
        ("for to in localhost ::1; do ping -qc1 $to >/dev/null && echo up; done", "up\nup"),
        (
            "echo $(whoami) $USER $(id -gn) $(hostname) $(su nobody -c whoami)",
            "root root root tandem nobody",
        ),
        ("stat -c %a /tmp /var/tmp /dev/shm /dev/mqueue | uniq", "1777"),
        ("/usr/bin/env grep -c ' /dev/pts ' /etc/mtab", "1"),
        ("cd /proc; ls -d sysvipc/shm sys/fs/inotify self/smaps | wc -l", "3"),
    ] {
        let output = guest.run(command, PATIENCE).unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim_end(), expected, "{output:?}");
    }
}

/// The guest reads its clock between two readings of ours, so each round trip bounds the offset from
/// both sides. Load only widens the bounds, and the quickest trips narrow them until they decide.
fn assert_clock_is_within_50_ms_of_ours(guest: &Guest) {
    const LIMIT: f64 = 0.05;
    guest.wait_ready(PATIENCE).unwrap();
    // The shell answers without starting a program.
    let answer = "stty -echo; echo RE''ADY; while read -r _; do echo \"$EPOCHREALTIME;\"; done\n";
    guest.type_text(answer).unwrap();
    guest.wait_for("READY", PATIENCE).unwrap();

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (mut least, mut most, started) = (f64::MIN, f64::MAX, Instant::now());
    while least < -LIMIT || most > LIMIT {
        let before = now();
        guest.type_text("\n").unwrap();
        let reading = guest.wait_for(";", PATIENCE).unwrap();
        let after = now();
        let guests: f64 = reading.trim_start().trim_end_matches(';').parse().unwrap();
        (least, most) = (least.max(guests - after), most.min(guests - before));
        let may_hold = least <= LIMIT && most >= -LIMIT && started.elapsed() < PATIENCE;
        assert!(may_hold, "the guest is ahead by {least} to {most} s");
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_words_after_two_dashes_arrive_whole_as_a_program_and_what_init_cannot_do_is_named() {
    let run = |cmdline| Process::guest(&prepared("GUEST"), &["--cmdline", cmdline]).finish();
    let added = r#"quiet nokaslr bare a="b c" -- sh -c "echo $a,$0,$1,$#; cat /proc/cmdline" bare "two words""#;
    let defaults = "console=ttyS0 panic=-1 reboot=panic_warm tandem_agent=2";
    let expected = format!("b c,bare,two words,1\r\n{defaults} {added}\r\n");
    assert_has(&run(added).assert_ended(0, "poweroff").text(), &expected);
    for (cmdline, said) in [
        ("quiet -- /no/such", "cannot run /no/such: No such file"),
        ("quiet tandem_modules=tandem_mbox,mbox_p", "cannot load the module mbox_p"),
    ] {
        assert_has(&run(cmdline).assert_ended(125, "failed").stderr, said);
    }
}

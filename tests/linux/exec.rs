//! `--exec` and `Vm::run`: the verdict, and the bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use tandem::{ErrorKind, Vm};

use crate::kernel::built;
use crate::support::prepared;
use crate::support::process::{Finished, Process};
use crate::support::{PATIENCE, Scratch, assert_has};

pub const NO_VIRTIO_CONSOLE: &str = "initcall_blacklist=virtio_console_init";

fn exec(command: &str, more: &[&str]) -> Finished {
    Process::guest(&built("bzImage"), &[&["--exec", command], more].concat()).finish()
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_status_is_the_commands_and_the_streams_are_its_alone() {
    let finished = exec(
        "echo '<0>noise' >/dev/kmsg; echo noise >/dev/console; echo out; echo err >&2; exit 7",
        &[],
    );
    finished.assert_ended(7, "exited");
    assert_eq!((finished.text().as_str(), finished.stderr.as_str()), ("out\n", "err\n"));
    let killed = exec("kill -9 $$", &["--verbose"]);
    assert_has(&killed.assert_ended(137, "exited").stderr, "Linux version");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_status_that_never_arrives_is_123_and_shows_the_console() {
    let panicked = exec("echo c >/proc/sysrq-trigger", &["--cmdline", "quiet"]);
    panicked.assert_ended(123, "panic");
    assert_has(&panicked.stderr, "sysrq triggered crash");
    exec("kill -9 $PPID; sleep 1000", &["--cmdline", "quiet"]).assert_ended(123, "no_status");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_boot_that_nobody_reads_is_quiet_and_a_failure_shows_all_of_its_log_once() {
    let once = |finished: &Finished, lines: &[&str]| {
        for line in lines {
            assert_eq!(finished.stderr.matches(line).count(), 1, "{line} in {}", finished.stderr);
        }
        assert!(finished.result["port_exits"].as_u64().unwrap() < 15_000);
    };
    let early = exec("true", &["--cmdline", "rdinit=/bin/false"]);
    once(early.assert_ended(123, "panic"), &["] Linux version", "] Command line", "Kernel panic"]);
    let late = exec("echo '<6>a remark' >/dev/kmsg; poweroff -f", &[]);
    once(late.assert_ended(123, "no_status"), &["] Linux version", "as init process", "a remark"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn where_exec_cannot_work_it_says_what_is_missing() {
    let other_init = exec("true", &["--cmdline", "quiet rdinit=/bin/sh", "--boot-timeout", "4"]);
    other_init.assert_ended(123, "no_status");
    assert_has(&other_init.stderr, "gave up after 4s");
    assert_has(&other_init.stderr, "initramfs.cpio");
    let no_port =
        exec("true", &["--cmdline", &format!("quiet {NO_VIRTIO_CONSOLE} reserve=0x2f8,8")]);
    no_port.assert_ended(123, "no_status");
    assert_has(&no_port.stderr, "CONFIG_VIRTIO_CONSOLE");
}

/// The timeout includes the boot, which a busy host can make long. So this tries longer ones, until
/// `run` says that one has ended a command that had started.
#[track_caller]
fn with_a_timeout_after_the_boot(run: impl Fn(&str) -> bool) {
    assert!(["6", "20", "80"].into_iter().any(run), "no command started before its timeout");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_hang_is_124_whether_or_not_its_output_is_read() {
    with_a_timeout_after_the_boot(|timeout| {
        let finished = exec("echo up; sleep 1000", &["--cmdline", "quiet", "--timeout", timeout]);
        finished.assert_ended(124, "timeout").text() == "up\n"
    });
    with_a_timeout_after_the_boot(|timeout| {
        let (unread, writer) = std::io::pipe().unwrap();
        let arguments = ["--cmdline", "quiet", "--exec", "yes", "--timeout", timeout];
        Process::guest_with(&built("bzImage"), &arguments, |it| _ = it.stdout(writer))
            .finish()
            .assert_ended(124, "timeout");
        std::io::read_to_string(unread).unwrap().starts_with("y\n")
    });
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn ten_mib_of_binary_output_arrive_unchanged() {
    let scratch = Scratch::new();
    let mut noise = vec![0; 10 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    scratch.file("noise", &noise);
    assert!(
        exec("cat noise", &["--cmdline", "quiet", "--share", &scratch.path("")])
            .assert_status(0)
            .stdout
            == noise
    );
}

fn takes_many_commands(vm: &Vm, longest: usize) {
    let run = |command: &[u8]| vm.run(OsStr::from_bytes(command), PATIENCE).unwrap();
    // Every byte but NUL, in the shell's own record of its arguments.
    let odd: Vec<u8> = (1..=255).cycle().take(longest - 40).collect();
    let command = [b"cat /proc/$$/cmdline; exit\n", &odd[..]].concat();
    assert!(run(&command).stdout == [b"sh\0-c\0--\0", &command[..], b"\0"].concat());

    for status in 0..10 {
        let output =
            run(format!("echo {status} >>/count; wc -l </count; printf e >&2; exit {status}")
                .as_bytes());
        assert_eq!(
            (output.status.code(), output.stdout, output.stderr),
            (Some(status), format!("{}\n", status + 1).into(), "e".into())
        );
    }
    // A job that holds the pipes neither delays its command nor speaks in the next.
    assert!(run(b"mkfifo /go /done; { cat /go; echo late; echo >/done; } &").status.success());
    assert_eq!(run(b"echo >/go; cat /done").stdout, b"\n");

    for endless in ["sleep 1000", "yes"] {
        assert_eq!(
            vm.run_streaming(endless, Duration::from_millis(300), std::io::sink(), std::io::sink())
                .unwrap_err()
                .kind(),
            ErrorKind::TimedOut
        );
        assert_eq!(run(b"echo next").stdout, b"next\n");
    }
    let forged = run(br"printf '\5\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0'; exit 3");
    assert_eq!((forged.status.code(), forged.stdout.len()), (Some(3), 16));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn one_boot_takes_many_commands_byte_for_byte() {
    let vm = Vm::builder(built("bzImage")).cmdline("quiet").start().unwrap();
    takes_many_commands(&vm, 128 << 10);
    assert_eq!(vm.run("x".repeat(128 << 10), PATIENCE).unwrap_err().kind(), ErrorKind::Config);
    vm.type_text("echo $((6 * 7))\n").unwrap();
    vm.wait_for("42", PATIENCE).unwrap();
    assert!(vm.stats().mmio_exits > 100, "the virtio console was not used");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn without_a_virtio_console_the_second_serial_port_serves_and_cannot_be_forged() {
    let vm =
        Vm::builder(built("bzImage")).cmdline("quiet").cmdline(NO_VIRTIO_CONSOLE).start().unwrap();
    takes_many_commands(&vm, 5000);
    let forge = r"mknod /tty c 4 65; printf '\5\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0' >/tty; exit 3";
    assert_eq!(vm.run(forge, PATIENCE).unwrap_err().kind(), ErrorKind::Agent);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn exec_runs_on_the_stock_kernel_which_lacks_9p() {
    let initramfs = built("initramfs.cpio");
    let stock = |more: &[&str]| {
        let arguments =
            ["--initrd", &initramfs, "--cmdline", "quiet", "--exec", "uname -r; exit 7"];
        Process::guest(&prepared("STOCK"), &[&arguments, more].concat()).finish()
    };
    assert_has(&stock(&[]).assert_status(7).text(), "cloud");
    stock(&["--share", "."]).assert_refused(&["CONFIG_9P_FS"]);
}

//! Where reports go, and that none outlives its run.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::node::NODE;
use crate::support::process::{Finished, Process, TANDEM, command};
use crate::support::relay::RELAY;
use crate::support::{PATIENCE, Scratch, assert_has, eventually, junit_cases};

const ALL: &str = "--result result --junit junit --trace trace";
const MARKS: [(&str, &str); 3] =
    [("--result", "\"poweroff\""), ("--junit", "</testsuites>"), ("--trace", "thread_name")];

/// Runs `script` in bash, in `scratch`. `guest` runs one that says hello and powers off.
fn shell(scratch: &Scratch, script: &str) -> Finished {
    let script = format!(
        "guest() {{ \"$0\" --kernel {NODE:?} --mbox-peer link --cmdline 'say:hello off' \"$@\"; }}
         set -e -o pipefail; {script}"
    );
    Process::spawn(command("bash", &["-c", &script, TANDEM]).current_dir(scratch.path(""))).finish()
}

fn read(scratch: &Scratch, name: &str) -> String {
    std::fs::read_to_string(scratch.path(name)).unwrap_or_default()
}

#[test]
fn wrong_usage_leaves_no_earlier_report() {
    let scratch = Scratch::new();
    for mistake in [
        format!("guest --no-such-option {ALL}"),
        "guest --result=result --junit=junit --trace=trace --timeout soon".into(),
        format!("$0 pair {ALL} --cpus"),
        format!("$0 piar {ALL}"),
    ] {
        shell(&scratch, &format!("guest {ALL}")).assert_status(0);
        shell(&scratch, &mistake).assert_status(2);
        assert_eq!(scratch.names(), ["trace"], "{mistake}");
        assert_eq!(read(&scratch, "trace"), "[\n]\n");
    }
}

#[test]
fn wrong_usage_spares_other_files_and_help_spares_all() {
    let scratch = Scratch::new();
    let contents = || ["result", "junit", "trace"].map(|name| read(&scratch, name));
    shell(&scratch, &format!("guest {ALL}")).assert_status(0);
    let reports = contents();
    shell(&scratch, &format!("guest {ALL} --help")).assert_status(0);
    shell(&scratch, &format!("$0 run {ALL} --check-file --wrong")).assert_status(2);
    shell(&scratch, "guest --wrong --result /dev/fd/3 3>>result").assert_status(2);
    assert_eq!(contents(), reports);

    let others = [("result", "{\"name\": 1}"), ("junit", "<html>"), ("trace", "[guest.a]")];
    others.iter().for_each(|(name, content)| _ = scratch.file(name, content));
    shell(&scratch, &format!("guest {ALL} --wrong")).assert_status(2);
    assert_eq!(contents(), others.map(|it| it.1));
}

#[test]
fn a_run_that_cannot_start_leaves_no_earlier_report() {
    let scratch = Scratch::new();
    for failing in ["guest --result missing/result", "guest --cpus 0", "$0 run missing.toml"] {
        shell(&scratch, &format!("guest {ALL}")).assert_status(0);
        shell(&scratch, &format!("{failing} --junit junit --trace trace")).assert_status(125);
        assert_eq!(junit_cases(&scratch.path("junit"))[0][0], "error", "{failing}");
        assert_eq!(read(&scratch, "trace"), "[\n]\n");
    }
}

#[test]
fn an_open_stream_keeps_what_it_holds() {
    for (option, mark) in MARKS {
        for (path, redirection) in [
            ("/dev/stdout", ">>log"),
            ("-", ">>log"),
            ("log", ">>log"),
            ("/dev/stderr", "2>>log"),
            ("/dev/fd/3", "3>>log"),
            ("/proc/self/fd/3", "3<>log"),
            ("to-stdout", ">>log"),
        ] {
            let scratch = Scratch::new();
            scratch.file("log", "earlier\n");
            let script =
                format!("ln -s /dev/stdout to-stdout; guest {option} {path} {redirection}");
            shell(&scratch, &script).assert_status(0);
            let log = read(&scratch, "log");
            assert!(log.starts_with("earlier\n") && log.contains(mark), "{script}: {log}");
        }
        let scratch = Scratch::new();
        shell(
            &scratch,
            &format!("{{ echo before; guest {option} /dev/stdout; echo after; }} >log"),
        );
        let log = read(&scratch, "log");
        assert!(log.starts_with("before\nhello") && log.ends_with("\nafter\n"), "{log}");
        assert_has(&log, mark);
    }
}

#[test]
fn a_report_reaches_a_pipe_a_fifo_a_link_and_a_socket() {
    for (option, mark) in MARKS {
        for script in [
            format!("guest {option} >(cat >got); wait $!"),
            format!("mkfifo fifo; cat fifo >got & guest {option} fifo; wait $!"),
            format!("guest {option} /dev/stderr 2>&1 >/dev/null | cat >got"),
            format!("ln -s got dangling; guest {option} dangling; test -L dangling"),
            format!("ln -s . here; ln -s new logs; guest --log-dir logs {option} here/logs/../got"),
        ] {
            let scratch = Scratch::new();
            shell(&scratch, &script).assert_status(0);
            let got = read(&scratch, "got");
            assert_has(&got, mark);
            assert!(option == "--junit" || serde_json::from_str::<Value>(&got).is_ok(), "{got}");
        }
    }
    // A service's output is a socket, which cannot be opened by its path.
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let arguments = ["--kernel", NODE, "--cmdline", "off", "--result", "/dev/stdout"];
    let process = Process::spawn(command(TANDEM, &arguments).stdout(OwnedFd::from(theirs)));
    process.finish().assert_status(0);
    let mut got = String::new();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    ours.read_to_string(&mut got).unwrap();
    assert_has(&got, "\"poweroff\"");
}

#[test]
fn reports_share_a_stream_but_never_a_file() {
    let scratch = Scratch::new();
    let nowhere = "--result /dev/null --junit /dev/null --trace /dev/null --log-dir /dev/null";
    shell(&scratch, &format!("guest {nowhere}")).assert_status(0);
    let text = shell(&scratch, "guest --result - --junit - --trace -").assert_status(0).text();
    MARKS.iter().for_each(|(_, mark)| assert_has(&text, mark));
    assert_eq!(scratch.names(), [""; 0]);

    for options in [
        "--result one --junit ./one",
        "--junit one --trace other-name",
        "--log-dir logs --result logs/guest.log",
    ] {
        shell(&scratch, &format!("ln -sf one other-name; guest {options}"))
            .assert_refused(&["the same file"]);
    }
}

#[test]
fn a_report_overwrites_no_other_file_of_the_run() {
    let scratch = Scratch::new();
    let content = "x".repeat(4096);
    scratch.file("used", &content);
    for (options, what) in [
        ("--result used --ivshmem-plain used", "it is the shared memory"),
        ("--trace used --remoteproc used", "it is a remote processor's firmware"),
        ("--junit new --core ./new", "it is the core file"),
    ] {
        shell(&scratch, &format!("guest {options}")).assert_refused(&[what]);
    }
    assert_eq!(read(&scratch, "used"), content);
    assert_eq!(scratch.names(), ["used"]);
}

#[test]
fn a_path_that_cannot_take_a_report_is_named() {
    let scratch = Scratch::new();
    scratch.file("input", "precious");
    for (options, why) in [
        ("--result /dev/stdin <input", "not open for writing"),
        ("--result first --junit /dev/fd/3 3>&-", "not open for writing"),
        ("--log-dir /dev/stdout", "takes a folder"),
    ] {
        shell(&scratch, &format!("guest {options}")).assert_refused(&[why]);
    }
    assert_eq!(read(&scratch, "input"), "precious");
}

#[test]
fn a_signal_during_the_search_for_the_fewest_faults_keeps_the_verdict() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let scratch = Scratch::new();
        let pair = ["pair", "--ivshmem", "--kernel", RELAY, "--memory", "4"];
        let faults = ["--a-fault", "delay,time=1ms,at=1", "--a-fault", "delay,time=1h,at=3"];
        let mut run = command(TANDEM, &[&pair[..], &faults].concat());
        run.args(["--cmdline", "ivshmem 9", "--timeout", "2"]).args(ALL.split(' '));
        let mut process = Process::spawn(run.current_dir(scratch.path("")));
        process.stderr.until("looking for the fewest faults");
        process.signal(signal);
        process.finish();
        let result: Value = serde_json::from_str(&read(&scratch, "result")).unwrap();
        assert_eq!(result["exit_status"], 124);
        assert_has(result["replay"].as_str().unwrap(), "at=3");
        assert_eq!(junit_cases(&scratch.path("junit")).len(), 2);
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_reader_that_has_stalled() {
    let (_reader, mut writer) = std::io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![0; capacity.try_into().unwrap()]).unwrap();
    let arguments = ["--kernel", NODE, "--cmdline", "off", "--result", "-"];
    let process = Process::spawn(command(TANDEM, &arguments).stdout(writer));
    eventually("it writes the report", || process.thread_file("tandem-report", "comm").is_some());
    process.signal(Signal::SIGTERM);
    process.finish().assert_refused(&["its reader does not take the report"]);
}

//! `scripts/with-kvm`, `scripts/build-guest` and `scripts/build-released`.

mod support;

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use support::node::NODE;
use support::process::{Process, TANDEM, command, marked_processes};
use support::terminal::Terminal;
use support::{Scratch, assert_has, eventually, junit_cases};

fn script(name: &str, arguments: &[&str]) -> Command {
    let path = format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR"));
    // If the tests run under nohup, the script would otherwise ignore SIGHUP too.
    let mut script = command("env", &["--default-signal", "bash", &path]);
    script.args(arguments).env("TANDEM_BINARY", TANDEM);
    script
}

fn emulated(arguments: &[&str]) -> Command {
    let mut command = script("with-kvm", arguments);
    command.env("TANDEM_EMULATE", "1");
    command
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_passes_everything_through() {
    let (scratch, temporary) = (Scratch::new(), Scratch::new());
    let report =
        r#"cat; printf '%s|' "$@" "$PWD" "$kernel" >&2; "$0" doctor >kept; sleep 1000 & exit 7"#;
    let mut command = emulated(&["sh", "-c", report, TANDEM, "a 'b\" $c", "", "x\ny"]);
    // The script has a variable of that name too.
    command.current_dir(scratch.path("")).env("kernel", "w w").env("TMPDIR", temporary.path(""));
    let mut process = Process::spawn(&mut command);
    let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    process.send(&input);
    process.child.stdin = None;
    let finished = process.finish();
    assert!(finished.assert_status(7).stdout == input);
    let folder = scratch.path("");
    assert!(
        finished
            .stderr
            .ends_with(&format!("a 'b\" $c||x\ny|{}|w w|", folder.trim_end_matches('/')))
    );
    assert_has(&std::fs::read_to_string(scratch.path("kept")).unwrap(), "KVM: emulated host");
    assert_eq!((temporary.names().len(), marked_processes(&temporary.path("")).len()), (0, 0));
}

/// Names directly in /tmp that no other program has, removed after the test.
struct NamesInTmp(tempfile::TempDir);

impl NamesInTmp {
    fn path(&self, ending: &str) -> String {
        format!("{}{ending}", self.0.path().display())
    }

    /// The ending of each name that exists, sorted. The folder that reserves the names has none.
    fn endings(&self) -> Vec<String> {
        let ending = |entry: std::fs::DirEntry| {
            Some(entry.path().to_str()?.strip_prefix(&self.path("."))?.to_owned())
        };
        let mut endings =
            Vec::from_iter(std::fs::read_dir("/tmp").unwrap().flatten().filter_map(ending));
        endings.sort();
        endings
    }
}

impl Drop for NamesInTmp {
    fn drop(&mut self) {
        for ending in self.endings() {
            let path = self.path(&format!(".{ending}"));
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path));
        }
    }
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_has_sockets_in_tmp_and_shares_the_files_there() {
    const SCRIPT: &str = r#"
        set -e
        for socket in "$1.socket" "$1.outside"; do
            "$0" peer "$socket" echo --count 1 &
            "$0" peer "$socket" send 0 0xcafe --reply
            wait $!
        done
        echo more >>"$1.changed"
        mv "$1.old" "$1.renamed"
        ln -sf "$1.renamed" "$1.link"
        mkdir "$1.new folder" && echo new >"$1.new folder/file"
        mkfifo "$1.fifo"
        echo at once >"$1/file"
        echo written
        read -r _"#;
    let tmp = NamesInTmp(tempfile::tempdir_in("/tmp").unwrap());
    let read = |ending| std::fs::read_to_string(tmp.path(ending)).unwrap();
    std::fs::write(tmp.path(".changed"), "first\n").unwrap();
    std::fs::write(tmp.path(".old"), "moved\n").unwrap();
    std::os::unix::fs::symlink(tmp.path(".changed"), tmp.path(".link")).unwrap();
    // Nobody in the emulated host listens here, so Tandem replaces this socket there.
    let _outside = std::os::unix::net::UnixListener::bind(tmp.path(".outside")).unwrap();

    let mut process = Process::spawn(&mut emulated(&["sh", "-c", SCRIPT, TANDEM, &tmp.path("")]));
    assert_eq!(process.stdout.until("written\n"), "0xcafe\n0xcafe\n");
    assert_eq!(read("/file"), "at once\n");
    process.send("\n");
    process.finish().assert_status(0);

    assert_eq!(tmp.endings(), ["changed", "link", "new folder", "outside", "renamed"]);
    let files = [".changed", ".renamed", ".link", ".new folder/file"].map(read);
    assert_eq!(files, ["first\nmore\n", "moved\n", "moved\n", "new\n"]);
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_leaves_no_process_when_it_is_killed() {
    let temporary = Scratch::new();
    let mut process = Process::spawn(
        emulated(&["sh", "-c", "echo up; sleep 1000"]).env("TMPDIR", temporary.path("")),
    );
    process.stdout.until("up");
    assert!(marked_processes(&temporary.path("")).len() > 1);
    process.signal(Signal::SIGKILL);
    eventually("all are gone", || marked_processes(&temporary.path("")).is_empty());
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_lets_a_cancelled_run_say_so_and_leaves_no_process() {
    // The shell dies of SIGTERM and SIGHUP before Tandem has written its reports.
    const SCRIPT: &str =
        r#""$0" --kernel "$1" --cmdline say:up --result result --junit junit; exit"#;
    for (signal, is_for_group) in
        [(Signal::SIGINT, true), (Signal::SIGTERM, false), (Signal::SIGHUP, true)]
    {
        let (scratch, temporary) = (Scratch::new(), Scratch::new());
        let mut command = emulated(&["sh", "-c", SCRIPT, TANDEM, NODE]);
        command.current_dir(scratch.path("")).env("TMPDIR", temporary.path("")).process_group(0);
        let mut process = Process::spawn(&mut command);
        process.stdout.until("up");
        if is_for_group {
            killpg(Pid::from_raw(process.child.id().cast_signed()), signal).unwrap();
        } else {
            process.signal(signal);
        }
        let status = 128 + signal as i32;
        assert_has(&process.finish().assert_status(status).stderr, "tandem: ");
        let result = std::fs::read_to_string(scratch.path("result")).unwrap();
        assert_has(&result, &format!("\"exit_status\": {status}"));
        assert_eq!(junit_cases(&scratch.path("junit"))[0][0], "failure");
        eventually("all are gone", || marked_processes(&temporary.path("")).is_empty());
    }
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_leaves_no_earlier_report_when_cancelled_before_the_command() {
    let (scratch, temporary) = (Scratch::new(), Scratch::new());
    let result = scratch.file("result", "{\n  \"exit_status\": 0\n}\n");
    let other = scratch.file("other", "<html>");
    let mut command = emulated(&["sh", "-c", "sleep 1000", "--result", &result, "--junit", &other]);
    let process = Process::spawn(command.env("TMPDIR", temporary.path("")));
    eventually("QEMU starts", || {
        marked_processes(&temporary.path("")).iter().any(|it| it.starts_with("qemu"))
    });
    process.signal(Signal::SIGTERM);
    process.finish().assert_status(143);
    assert_eq!(
        [result, other].map(|it| std::fs::read_to_string(it).unwrap_or_default()),
        ["", "<html>"]
    );
}

#[test]
#[ignore = "boots the emulated host; scripts/test runs it"]
fn with_kvm_gives_a_terminal_for_a_terminal() {
    let mut terminal = Terminal::new();
    let mut command = emulated(&[
        "sh",
        "-c",
        "test -t 0 -a -t 1 && echo ask && read n && echo err >&2 && exit $n",
    ]);
    terminal.attach(&mut command);
    let process = Process::spawn(&mut command);
    terminal.screen.until("ask");
    terminal.press("9\r");
    assert_has(&process.finish().assert_status(9).stderr, "err");
    assert!(terminal.is_restored());
}

#[test]
fn build_released_says_so_when_the_history_lacks_the_commit() {
    let export = Scratch::new();
    std::fs::create_dir_all(export.path("scripts/lib")).unwrap();
    for name in ["scripts/build-released", "scripts/lib/common.sh"] {
        std::fs::copy(format!("{}/{name}", env!("CARGO_MANIFEST_DIR")), export.path(name)).unwrap();
    }
    let mut script = command("bash", &[&export.path("scripts/build-released")]);
    // Git must not find a checkout that the temporary folder happens to be in.
    script.env("TANDEM_CACHE", export.path("cache")).env("GIT_DIR", export.path(".git"));
    let finished = Process::spawn(&mut script).finish();
    assert_has(&finished.assert_status(3).stderr, "is not in the history");
    assert_eq!(finished.text(), "");
}

#[test]
fn build_guest_names_a_bad_option() {
    let run = |arguments: &[&str]| Process::spawn(&mut script("build-guest", arguments)).finish();
    run(&["--tree", "/missing"]).assert_refused(&["/missing is not a Linux source tree"]);
    let scratch = Scratch::new();
    let config = scratch
        .file("config", "\u{feff}CONFIG_A=y\r\n\r\n  CONFIG_B=n \r\n# fine\r\nCONFIG_C = y\r\n");
    run(&["--config", &config]).assert_refused(&["config:5: not CONFIG_NAME=VALUE"]);
    let commented = scratch.file("commented", "CONFIG_A=\"#\"\nCONFIG_B=y # why\nCONFIG_C\n");
    run(&["--config", &commented]).assert_refused(&["commented:3: not CONFIG_NAME=VALUE"]);
    let old_mac = scratch.file("old_mac", "# fine\rCONFIG_A=y\rCONFIG_B\r");
    run(&["--config", &old_mac]).assert_refused(&["old_mac:3: not CONFIG_NAME=VALUE"]);
    run(&["--config", "/missing"]).assert_refused(&["/missing"]);
    assert_has(&run(&["--compress", "rar"]).assert_status(2).stderr, "gzip or xz");
}

//! Host folders in the guest. crates/devices has the tests with a hostile 9p client.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::time::{Duration, UNIX_EPOCH};

use tandem::{HostPeer, Link, Mode, Share, Vm};

use crate::kernel::{kernel_options, linux, tandem_with_linux};
use crate::support::exec::output_of;
use crate::support::prepared;
use crate::support::process::{Process, TANDEM, command, library_to_preload};
use crate::support::{PATIENCE, Scratch, assert_has};

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_module_built_on_the_host_loads_from_a_share_and_trades_words() {
    for mode in [Mode::Simple, Mode::Both] {
        let link = Link::local().mode(mode);
        let peer = HostPeer::join(&link).unwrap();
        // It waits for the module.
        peer.send(3, 41).unwrap();
        let guest = linux().cmdline("quiet").link(link);
        let vm = guest.share(Share::new(prepared("MODULE")).read_only()).start().unwrap();
        assert!(vm.run("insmod adder.ko", PATIENCE).unwrap().status.success());
        assert_eq!(peer.receive(3, PATIENCE).unwrap(), 42);
        for word in [0, 1, 0xcafe] {
            peer.send(3, word).unwrap();
            assert_eq!(peer.receive(3, PATIENCE).unwrap(), word + 1);
        }
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn shares_are_live_read_only_where_asked_and_closed_to_the_outside() {
    let (outside, open, closed) = (Scratch::new(), Scratch::new(), Scratch::new());
    symlink(outside.file("secret", "of the host"), open.path("link")).unwrap();
    symlink("..", open.path("up")).unwrap();
    closed.file("file", "fixed\n");
    let script = format!(
        "mkdir d && echo made >d/x && mv d/x d/y && cat '/mnt/a b:c/file' || exit 1
        cat link up/{}/secret && exit 2
        cd '/mnt/a b:c'; touch new && exit 3
        mount -o remount,rw . || exit 4
        for change in 'touch new' 'rm file' 'chmod 0 file' 'truncate -s 0 file' 'mkdir d'; do $change && exit 5; done
        echo more >>file || exit 0",
        outside.path("").rsplit('/').nth(1).unwrap(),
    );
    let shares = [open.path(""), closed.path("") + ":/mnt/a b:c:ro"];
    let finished = tandem_with_linux(&[
        "--cmdline",
        "quiet",
        "--share",
        &shares[0],
        "--share",
        &shares[1],
        "--exec",
        &script,
    ]);
    assert_eq!(finished.assert_status(0).text(), "fixed\n");
    assert_has(&finished.stderr, "can't create file: Read-only file system");
    assert_eq!(std::fs::read(open.path("d/y")).unwrap(), b"made\n");
    assert_eq!(
        (closed.names(), std::fs::read(closed.path("file")).unwrap()),
        (vec!["file".into()], "fixed\n".into())
    );
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_file_is_linked_into_another_folder_under_the_first_landlock() {
    let (scratch, folder) = (Scratch::new(), Scratch::new());
    folder.file("file", "text\n");
    // `mv` would hide a refusal by copying.
    let script = "mkdir other && ln file other/link";
    let mut tandem = command(TANDEM, &kernel_options());
    tandem.args(["--cmdline", "quiet", "--share", &folder.path(""), "--exec", script]);
    tandem.env("LD_PRELOAD", library_to_preload(&scratch, "first_landlock"));
    Process::spawn(&mut tandem).finish().assert_status(0);
    assert_eq!(std::fs::metadata(folder.path("other/link")).unwrap().nlink(), 2);
}

/// A sandboxed guest that starts in `folder`, with the tests' programs at /programs.
fn guest_in(folder: &Scratch, cmdline: &str) -> Vm {
    let programs = Share::new(prepared("PROGRAMS")).at("/programs").read_only();
    let guest = linux().cmdline(cmdline).sandbox(true);
    guest.share(Share::new(folder.path(""))).share(programs).start().unwrap()
}

#[track_caller]
fn run(vm: &Vm, script: &str) -> String {
    output_of(vm, &format!("set -e; {script}"))
}

/// Each side holds the file open while the other writes to it.
fn assert_writes_are_seen_at_once(vm: &Vm, folder: &Scratch) {
    let path = folder.file("live", "1\n");
    run(
        vm,
        "mkfifo /tmp/go /tmp/seen
        (exec 3<>live; read -r a <&3; echo 2 >&3; echo $a >/tmp/seen
         read -r _ </tmp/go; read -r b <&3; echo $b >/tmp/seen) </dev/null >/dev/null 2>&1 &",
    );
    assert_eq!(run(vm, "cat /tmp/seen"), "1\n");
    assert_eq!(std::fs::read(&path).unwrap(), b"1\n2\n");
    File::options().append(true).open(&path).unwrap().write_all(b"3\n").unwrap();
    assert_eq!(run(vm, "echo >/tmp/go; cat /tmp/seen"), "3\n");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_share_behaves_as_a_local_disk() {
    let folder = Scratch::new();
    let dated = File::create(folder.path("dated")).unwrap();
    dated.set_modified(UNIX_EPOCH + Duration::new(1_000_000_000, 123_456_789)).unwrap();
    let odd = std::path::PathBuf::from(folder.path("odd"));
    std::fs::create_dir(&odd).unwrap();
    std::fs::write(odd.join(OsStr::from_bytes(b"caf\xe9")), "latin\n").unwrap();
    symlink("../dated", folder.path("old")).unwrap();
    let vm = guest_in(&folder, "quiet");

    run(&vm, "/programs/files flock fcntl appends large_appends scattered unlinked times");
    assert_eq!(dated.metadata().unwrap().mtime_nsec(), 123_456_790);
    assert_has(&run(&vm, "! /programs/files mapping 2>&1"), "Invalid argument");
    assert_eq!(run(&vm, "cat odd/*"), "latin\n");
    assert_eq!(run(&vm, "mv old odd/new; readlink odd/new"), "../dated\n");
    run(&vm, "umask 0; touch open; mkdir wide");
    let mode = |name| std::fs::metadata(folder.path(name)).unwrap().mode() & 0o777;
    assert_eq!(["open", "wide"].map(mode), [0o666, 0o777]);

    let copies = "mkdir -p a/sub b; echo text >a/file; chmod 444 a/file; chown 0:0 a/file
        ln a/file a/hard; ln -s file a/near; ln -s ../file a/sub/far
        cp -a a copy; tar -c a | tar -x -C b
        for tree in copy b/a; do cat $tree/near $tree/sub/far; stat -c '%a %h %u' $tree/hard; done";
    assert_eq!(run(&vm, copies), "text\ntext\n444 2 0\n".repeat(2));
    assert_eq!(std::fs::read(folder.path("copy/near")).unwrap(), b"text\n");
    assert!(std::fs::read(folder.path("copy/sub/far")).is_err());

    // Its listing takes more than one message.
    std::fs::create_dir(folder.path("many")).unwrap();
    for index in 0..400 {
        folder.file(&format!("many/{index:0200}"), "");
    }
    assert_eq!(run(&vm, "set -- many/*; echo $#; rm -r many"), "400\n");
    assert_writes_are_seen_at_once(&vm, &folder);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_shared_writable_mapping_works_when_asked_for() {
    let folder = Scratch::new();
    let vm = guest_in(&folder, "quiet tandem_share_mmap=1");
    run(&vm, "/programs/files mapping flock fcntl scattered unlinked; sync");
    assert_eq!(std::fs::read(folder.path("mapped")).unwrap(), b"mapped");
    assert_writes_are_seen_at_once(&vm, &folder);
}

/// The programs come from the host's /usr, which on a host with a merged /usr holds their loader
/// and libraries too.
#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_hosts_make_and_git_work_on_a_share() {
    let project = Scratch::new();
    project.file("Makefile", "out: in\n\tcp in out\n");
    project.file("in", "text\n");
    // Git would trust a folder of root's anyway.
    if nix::unistd::geteuid().is_root() {
        chown(project.path(""), Some(65534), Some(65534)).unwrap();
    }
    let script = "set -e
        for path in /usr/lib64 /usr/lib/*-linux-gnu; do ln -s $path ${path#/usr}; done
        git() { /usr/bin/git -c user.name=Test -c user.email=test@example.org \"$@\"; }
        git init -q; git add .; git commit -qm first
        /usr/bin/make; /usr/bin/make -q
        echo more >>in; /usr/bin/make; cmp in out
        git status --short";
    let finished = tandem_with_linux(&[
        "--cmdline",
        "quiet",
        "--share",
        &project.path(""),
        "--share",
        "/usr:ro",
        "--exec",
        script,
    ]);
    assert_eq!(finished.assert_status(0).text(), "cp in out\ncp in out\n M in\n?? out\n");
    assert!(!finished.stderr.contains("skew"), "{}", finished.stderr);
}

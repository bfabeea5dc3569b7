//! Tandem without privileges, in the group that owns /dev/kvm.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Stdio;

use crate::kernel::built;
use crate::support::process::{Process, TANDEM, command};
use crate::support::{Scratch, assert_has};

const SCRIPT: &str = r#"
    set -e
    test "$(id -u)" != 0
    ./tandem doctor
    ./tandem pingpong --iterations 10 --mode simple,both
    ./tandem broker ivshmem & broker=$!
    ./tandem peer link echo & peer=$!
    trap 'kill $broker $peer; wait' EXIT
    until test -S ivshmem; do kill -0 $broker; sleep 0.05; done
    mkdir out
    ./tandem --kernel bzImage --memory 96 --cmdline 'quiet mbox_pp.iterations=10 mbox_pp.timeout_ms=100000' \
        --mbox-peer link --ivshmem ivshmem --control control --trace trace --result result --share out \
        --low-latency --lock-shm --wait-peer \
        --exec 'echo run >/proc/mbox_pp/control && echo made >file' & guest=$!
    ./tandem peer ivshmem --ivshmem watch >/dev/null & peer="$peer $!"
    wait $guest
"#;

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn every_part_works_for_an_ordinary_user() {
    // Root's own files may be closed to that user.
    let home = Scratch::new();
    std::fs::set_permissions(home.path(""), PermissionsExt::from_mode(0o777)).unwrap();
    std::fs::copy(TANDEM, home.path("tandem")).unwrap();
    std::fs::copy(built("bzImage"), home.path("bzImage")).unwrap();
    let group = std::fs::metadata("/dev/kvm").unwrap().gid().to_string();
    let as_nobody = ["--reuid=65534", "--regid=65534", "--groups", &group];
    let user = if nix::unistd::geteuid().is_root() { &as_nobody[..] } else { &[] };
    let mut shell = command("setpriv", &[user, &["sh", "-c", SCRIPT]].concat());
    shell.current_dir(home.path("")).env("TMPDIR", home.path("")).stdin(Stdio::null());
    assert_has(&Process::spawn(&mut shell).finish().assert_status(0).text(), "\nboth ");
    assert_eq!(std::fs::read(home.path("out/file")).unwrap(), b"made\n");
    let mut names = home.names();
    names.sort();
    assert_eq!(names, ["bzImage", "out", "result", "tandem", "trace"]);
}

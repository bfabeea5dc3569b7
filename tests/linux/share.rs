//! Host folders in the guest. crates/devices has the tests with a hostile 9p client.

use tandem::{HostPeer, Link, Mode, Share, Vm};

use crate::shell::built;
use crate::support::prepared;
use crate::support::process::tandem;
use crate::support::{PATIENCE, Scratch, assert_has};

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_module_built_on_the_host_loads_from_a_share_and_trades_words() {
    for mode in [Mode::Simple, Mode::Both] {
        let link = Link::local().mode(mode);
        let peer = HostPeer::join(&link).unwrap();
        // It waits for the module.
        peer.send(3, 41).unwrap();
        let guest = Vm::builder(built("bzImage")).cmdline("quiet").link(link);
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
    std::os::unix::fs::symlink(outside.file("secret", "of the host"), open.path("link")).unwrap();
    std::os::unix::fs::symlink("..", open.path("up")).unwrap();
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
    let finished = tandem(&[
        "--kernel",
        &built("bzImage"),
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

//! Linux attaches to a peer that runs by itself.

use tandem::{Guest, Link, RpmsgPeer, Share};

use crate::support::exec::output_of;
use crate::support::rpmsg::{built_firmware, while_echoing};
use crate::support::{MODES, PATIENCE, prepared};

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn to_each_kind_of_remote_and_again_when_either_end_restarts() {
    let link = Link::local();
    let linux = Guest::builder(prepared("GUEST"))
        .cmdline("quiet tandem_modules=tandem_rproc tandem_rproc.attach=0")
        .share(Share::new(prepared("FIRMWARE")))
        .link(link.clone())
        .strict(true)
        .start()
        .unwrap();
    let run = |command: &str| output_of(&linux, command);
    let traffic = || run("./rpmsg traffic 300");
    let await_detach =
        || run("until grep -q detached /sys/class/remoteproc/*/state; do sleep 0.01; done");

    for (firmware, mode) in ["c.elf", "rust.elf", "c.elf"].into_iter().zip(MODES) {
        let remote =
            Guest::builder(built_firmware(firmware)).link(link.clone().mode(mode)).start().unwrap();
        traffic();
        run("dmesg -c");
        remote.restart().unwrap();
        run("until dmesg | grep -q 'creating channel second'; do sleep 0.01; done");
        traffic();
        drop(remote);
        await_detach();
    }
    let remote = RpmsgPeer::remote(&link).unwrap();
    while_echoing(&remote, || {
        traffic();
        linux.restart().unwrap();
        traffic();
        run("rmmod tandem_rproc && modprobe tandem_rproc attach=0");
        traffic();
    });
    linux.check_kernel(PATIENCE).unwrap();
}

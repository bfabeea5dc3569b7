//! Debian's cloud kernel, as it ships.

use crate::kernel::built;
use crate::shell::Shell;
use crate::support::prepared;
use crate::support::{Scratch, assert_has};

fn boot(arguments: &[&str]) -> Shell {
    Shell::start(&prepared("STOCK"), &[&["--initrd", &built("initramfs.cpio")], arguments].concat())
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn it_lists_the_device_and_powers_off() {
    let scratch = Scratch::new();
    let mut shell = boot(&["--mbox-peer", &scratch.path("link"), "--shm", "1G"]);
    assert_has(&shell.run("uname -r"), "cloud");
    let ids =
        "cd /sys/bus/pci/devices/0000:00:01.0; echo $(cat vendor device subsystem_device class)";
    assert_eq!(shell.run(ids), "0x1af4 0x1111 0x1100 0x078000");
    assert_has(&shell.run("cat resource"), "0x0000000100000000 0x000000013fffffff");
    shell.last("poweroff").assert_ended(0, "poweroff");
}

/// Its pvpanic driver is a module, which is not loaded here.
#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn its_panic_is_told_from_its_reboot() {
    boot(&[]).last("echo c >/proc/sysrq-trigger").assert_ended(123, "panic");
    boot(&[]).last("reboot").assert_ended(0, "reset");
}

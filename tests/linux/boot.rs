use crate::kernel::built;
use crate::shell::Shell;
use crate::support::prepared;
use crate::support::process::{Process, command};
use crate::support::{Scratch, without_pvh_note};

/// A cpio archive with the file /hello, padded with `padding` bytes.
fn initrd(scratch: &Scratch, padding: usize) -> String {
    scratch.file("hello", "from the initrd");
    scratch.file("padding", vec![7; padding]);
    let mut cpio = command("sh", &["-c", "ls hello padding | cpio -o -H newc >initrd"]);
    Process::spawn(cpio.current_dir(scratch.path(""))).finish().assert_status(0);
    scratch.path("initrd")
}

/// The bytes of RAM that the guest's kernel has found.
fn ram_bytes(shell: &mut Shell) -> u64 {
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let ranges = shell.run("grep 'System RAM' /proc/iomem | cut -d' ' -f1");
    let ranges = ranges.lines().map(|line| line.split_once('-').unwrap());
    ranges.map(|(first, last)| hex(last) + 1 - hex(first)).sum()
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn every_format_boots_whatever_its_name_with_an_initrd_and_all_its_ram() {
    let scratch = Scratch::new();
    let initrd = initrd(&scratch, 0);
    let magics: [(_, &[u8]); 4] = [
        ("GUEST", b"\x02\x21\x4c\x18"),
        ("GZIP", b"\x1f\x8b"),
        ("XZ", b"\xfd7zXZ"),
        ("ZSTD", b"\x28\xb5\x2f\xfd"),
    ];
    let mut kernels =
        vec![std::fs::read(built("vmlinux")).unwrap(), without_pvh_note(&built("vmlinux"))];
    for (name, magic) in magics {
        let image = std::fs::read(prepared(name)).unwrap();
        let payload = u32::from_le_bytes(*image[0x248..].first_chunk().unwrap()) as usize;
        assert!(
            image[(usize::from(image[0x1f1]) + 1) * 512 + payload..].starts_with(magic),
            "{name}"
        );
        kernels.push(image);
    }
    // The last four sizes end below the PCI window, or go on above it.
    for (kernel, mib) in kernels.into_iter().zip([256, 256, 3072, 3330, 4096, 8192]) {
        let options = ["--memory", &mib.to_string(), "--initrd", &initrd];
        let mut shell = Shell::start(&scratch.file("kernel.txt", kernel), &options);
        // All but the first page and the PC's hole below 1 MiB.
        assert_eq!(ram_bytes(&mut shell), (mib << 20) - 0x6_1400);
        assert_eq!(shell.run("cat /hello"), "from the initrd");
        assert_eq!(
            shell.run("dmesg | grep -E 'WARNING|BUG|Firmware Bug|ACPI.*(Error|Warning)'; true"),
            ""
        );
        shell.last("poweroff").assert_ended(0, "poweroff");
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_size_that_a_refusal_names_does_boot() {
    let scratch = Scratch::new();
    let initrd = initrd(&scratch, 24 << 20);
    let refused =
        Process::guest(&built("bzImage"), &["--memory", "32", "--initrd", &initrd]).finish();
    refused.assert_refused(&["do not fit in 32 MiB"]);
    let size = refused.stderr.split_once("--memory ").unwrap().1.trim_end_matches([')', '\n']);
    let mut shell = Shell::start(&built("bzImage"), &["--memory", size, "--initrd", &initrd]);
    assert_eq!(shell.run("stat -c %s /padding"), (24 << 20).to_string());
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_cpus_are_cores_of_one_package() {
    let mut shell = Shell::start(&built("bzImage"), &["--cpus", "3"]);
    let topology = "cd /sys/devices/system/cpu; for cpu in cpu[0-9]*/topology; do \
        echo $(cd $cpu; cat physical_package_id core_id thread_siblings_list package_cpus_list); done";
    assert_eq!(shell.run(topology), "0 0 0 0-2\n0 1 1 0-2\n0 2 2 0-2");
    shell.last("reboot").assert_ended(0, "reset");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_panic_gives_123_and_a_halt_waits_for_the_host() {
    Shell::start(&built("bzImage"), &[])
        .last("echo c >/proc/sysrq-trigger")
        .assert_ended(123, "panic");

    let mut halted = Shell::start(&built("bzImage"), &[]);
    halted.begin("halt -f");
    halted.0.stdout.until("System halted");
    halted.0.signal(nix::sys::signal::Signal::SIGTERM);
    halted.0.finish().assert_ended(143, "signal");
}

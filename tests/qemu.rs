//! Tandem beside Debian's QEMU: the same guests, on one link or one after the other.

mod support;

use support::process::{Process, command};
use support::{EXCHANGE, MODES, Scratch, assert_has, prepared};
use tandem::Broker;

const FREESTANDING: &str = "-O2 -Wall -Wextra -Werror -ffreestanding -nostdlib -static -fno-pic -no-pie \
    -mgeneral-regs-only -fno-stack-protector -Iguest/bare -Iguest/include -Wl,--build-id=none";

/// The words of `line`, and then `more`, which may hold spaces.
fn spawn(line: &str, more: &[&str]) -> Process {
    let words: Vec<_> = line.split_whitespace().collect();
    Process::spawn(
        command(words[0], &words[1..]).args(more).current_dir(env!("CARGO_MANIFEST_DIR")),
    )
}

fn qemu(system: &str, more: &[&str]) -> Process {
    spawn(&format!("qemu-system-{system} -nodefaults -display none -serial stdio -no-reboot"), more)
}

/// Runs the exchange with QEMU first and with Tandem first, in each of Tandem's modes.
fn exchange_with(system: &str, kernel: &str, device: &str) {
    for (mode, is_qemu_first) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let scratch = Scratch::new();
        let socket = scratch.path("socket");
        let _broker = Broker::builder(&socket).vectors(2).start().unwrap();
        let start = |id, is_qemu| {
            let (chardev, device) = (
                format!("socket,id=c,path={socket}"),
                format!("ivshmem-doorbell,chardev=c,vectors=2{device}"),
            );
            let mut guest = match is_qemu {
                true => {
                    qemu(system, &["-kernel", kernel, "-chardev", &chardev, "-device", &device])
                }
                false => Process::guest(
                    EXCHANGE,
                    &["--ivshmem", &format!("{socket},vectors=2,mode={mode}")],
                ),
            };
            guest.stdout.until(&format!("joined as {id}"));
            guest
        };
        for guest in [start(0, is_qemu_first), start(1, !is_qemu_first)] {
            assert_has(&guest.finish().assert_status(0).text(), "verdict: 1000 good");
        }
    }
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn one_binary_exchanges_with_qemu_on_kvm() {
    exchange_with("x86_64 -machine q35 -bios qboot.rom -accel kvm -cpu host", EXCHANGE, "");
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn one_binary_exchanges_with_qemu_on_tcg() {
    exchange_with("x86_64 -machine q35 -bios qboot.rom -accel tcg", EXCHANGE, ",ioeventfd=off");
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn an_aarch64_guest_exchanges_with_ours() {
    let kernel = prepared("ARM_EXCHANGE");
    exchange_with(
        "aarch64 -machine virt,highmem=off,gic-version=2 -cpu cortex-a53",
        &kernel,
        ",ioeventfd=off",
    );
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn a_multiboot_guest_finds_the_same_machine_and_ends_with_the_same_status() {
    let scratch = Scratch::new();
    let (elf, flat) = (scratch.path("elf"), scratch.path("flat"));
    let sources = "tests/guest/multiboot/start.S tests/guest/multiboot/report.c";
    let compiler =
        format!("gcc -m32 {FREESTANDING} -Wl,-Ttext=0x100000,-N,--no-warn-rwx-segments {sources}");
    spawn(&compiler, &["-o", &elf]).finish().assert_status(0);
    spawn(&compiler, &["-DFLAT", "-Wl,--oformat=binary", "-o", &flat]).finish().assert_status(0);
    let modules =
        format!("{} x=1,,2,{}", scratch.file("one", "first"), scratch.file("two", "second"));
    let run_ours = |kernel: &str| {
        Process::guest(kernel, &["--memory", "64", "--cmdline", "a \"b c\"", "--initrd", &modules])
            .finish()
    };

    for kernel in [&elf, &flat] {
        let ours = run_ours(kernel);
        ours.assert_ended(0x21, "debug_exit");
        let machine = "x86_64 -accel tcg -m 64 -device isa-debug-exit,iobase=0xf4,iosize=4";
        let theirs =
            qemu(machine, &["-kernel", kernel, "-append", "a \"b c\"", "-initrd", &modules])
                .finish();
        // QEMU's BIOS keeps a little of the RAM for itself.
        let common = |text: &str| {
            Vec::from_iter(
                text.lines()
                    .filter(|line| !line.starts_with("upper") && !line.starts_with("ram 001"))
                    .map(String::from),
            )
        };
        assert_eq!(common(&ours.text()), common(&theirs.assert_status(0x21).text()));
        for line in [
            &format!("cmdline {kernel} a \"b c\"\n"),
            "x=1,2 = first\n",
            "upper 0000fc00\n",
            "ram 00100000 03f00000\n",
        ] {
            assert_has(&ours.text(), line);
        }
    }

    // A 32-bit ELF file is told the same without a header, which QEMU would refuse.
    let mut plain = std::fs::read(&elf).unwrap();
    let magic = plain.windows(4).position(|bytes| bytes == 0x1bad_b002u32.to_le_bytes()).unwrap();
    plain[magic] = 0;
    assert_has(&run_ours(&scratch.file("plain", plain)).assert_status(0x21).text(), "two = second");
    let cut = scratch.file("cut", &std::fs::read(&flat).unwrap()[..20]);
    run_ours(&cut).assert_refused(&["truncated Multiboot"]);
}

//! What a kernel is handed. tests/linux has the same with real ones.

use crate::support::process::Process;
use crate::support::puppet::{PUPPET, Puppet, Verb};
use crate::support::{Scratch, without_pvh_note};

const DEFAULTS: &str = "console=ttyS0 panic=-1 reboot=panic_warm";

#[test]
fn a_pvh_kernel_finds_all_its_ram_and_its_initrd() {
    let scratch = Scratch::new();
    let initrd = scratch.file("initrd", "the initrd\0");
    for mib in [2u64, 3072, 3330, 4096, 8192] {
        let mut guest = Puppet::start(&["--memory", &mib.to_string(), "--initrd", &initrd]);
        let info = guest.ask(Verb::BootInfo, 0, 0, 0);
        assert_eq!([guest.read(4, info), guest.read(4, info + 12)], [0x336e_c578, 1]);
        let [modules, rsdp, map] = [16, 32, 40].map(|field| guest.read(8, info + field));
        let [start, size] = [0, 8].map(|field| guest.read(8, modules + field));
        assert_eq!((guest.string(start).as_str(), size), ("the initrd", 11));
        assert_eq!(&guest.read(8, rsdp).to_le_bytes(), b"RSD PTR ");

        let mut total = 0;
        for entry in 0..guest.read(4, info + 48) {
            let [start, size, kind] =
                [0, 8, 16].map(|field| guest.read(8, map + 24 * entry + field));
            total += size;
            if kind == 1 {
                guest.write(8, start + size - 8, 0x4a4 + entry);
                assert_eq!(guest.read(8, start + size - 8), 0x4a4 + entry);
            }
        }
        assert_eq!(total, mib << 20);
    }
}

#[test]
fn the_command_line_arrives_whole_up_to_the_limit() {
    let longest = "x".repeat(2047 - DEFAULTS.len() - 1);
    for added in ["a=\"b c\" -- x", "-- é", &longest] {
        let mut guest = Puppet::start(&["--cmdline", added]);
        let info = guest.ask(Verb::BootInfo, 0, 0, 0);
        let cmdline = guest.read(8, info + 24);
        assert_eq!(guest.string(cmdline), format!("{DEFAULTS} {added}"));
    }
    Process::guest(PUPPET, &["--cmdline", &(longest + "x")]).finish().assert_refused(&[
        "command line",
        "2048",
        "2047",
    ]);
}

#[test]
fn an_elf_without_a_note_starts_in_long_mode_with_a_zero_page() {
    let scratch = Scratch::new();
    let kernel = scratch.file("bzImage", without_pvh_note(PUPPET));
    let mut guest = Puppet::ready(Process::guest(&kernel, &["--cmdline", "hello"]));
    let zero_page = guest.ask(Verb::BootInfo, 0, 0, 0);
    assert_eq!(guest.read(4, zero_page + 0x202).to_le_bytes()[..4], *b"HdrS");
    let cmdline = guest.read(4, zero_page + 0x228);
    assert_eq!(guest.string(cmdline), format!("{DEFAULTS} hello"));
    guest.power_off();
}

#[test]
fn the_tables_list_64_cpus_and_all_of_them_stop() {
    let mut guest = Puppet::start(&["--cpus", "64"]);
    let xsdt = guest.read(8, 0xe_0000 + 24);
    let madt = guest.read(8, xsdt + 36 + 8);
    assert_eq!(guest.read(4, madt).to_le_bytes()[..4], *b"APIC");
    for cpu in 0..64 {
        assert_eq!(guest.read(8, madt + 44 + 8 * cpu), 1 << 32 | cpu << 24 | cpu << 16 | 0x0800);
    }
    crate::support::eventually("the last vCPU runs", || {
        guest.0.thread_file("tandem-vcpu63", "comm").is_some()
    });
    guest.power_off();
}

#[test]
fn a_pvh_note_is_found_whatever_alignment_its_segment_has() {
    // The last field of the third program header.
    const NOTE_ALIGNMENT: usize = 64 + 2 * 56 + 48;
    let (scratch, mut elf) = (Scratch::new(), std::fs::read(PUPPET).unwrap());
    assert_eq!(elf[NOTE_ALIGNMENT], 4);
    for alignment in [1u64, 8, 16, 4096] {
        elf[NOTE_ALIGNMENT..][..8].copy_from_slice(&alignment.to_le_bytes());
        let mut guest = Puppet::ready(Process::guest(&scratch.file("kernel", &elf), &[]));
        let info = guest.ask(Verb::BootInfo, 0, 0, 0);
        assert_eq!(guest.read(4, info), 0x336e_c578);
    }
}

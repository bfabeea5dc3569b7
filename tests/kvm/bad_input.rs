//! Each bad input gets status 125 and a message that names it; wrong usage gets 2.

use crate::support::process::{Process, TANDEM, tandem};
use crate::support::puppet::{PUPPET, Puppet};
use crate::support::{Scratch, assert_has};

fn patched(mut bytes: Vec<u8>, patches: &[(usize, &[u8])]) -> Vec<u8> {
    patches.iter().for_each(|(at, patch)| bytes[*at..][..patch.len()].copy_from_slice(patch));
    bytes
}

/// The header of a Linux bzImage that unpacks to 32 MiB, with 64 KiB of zeroes for its code.
fn linux_header() -> Vec<u8> {
    patched(
        vec![0; 1024 + 0x1_0000],
        &[
            (0x1f1, &[1]),
            (0x1f4, &[0, 0x10]),
            (0x1fe, b"\x55\xaa\0\0HdrS\x0f\x02"),
            (0x20e, &[1, 0, 0, 1]),
            (0x22c, &[0xff, 0xff, 0xff, 0x7f]),
            (0x234, &[1, 0, 0, 0, 0xff, 0x07]),
            (0x24c, &[1]),
            (0x258, &[0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2]),
        ],
    )
}

#[test]
fn a_file_that_is_no_kernel_is_named_with_what_it_seems_to_be() {
    let scratch = Scratch::new();
    let elf = std::fs::read(PUPPET).unwrap();
    let gzipped = std::process::Command::new("gzip").args(["-c", PUPPET]).output().unwrap().stdout;
    let files = [
        (Vec::new(), "empty"),
        (elf[..20].to_vec(), "truncated"),
        (elf[..5000].to_vec(), "truncated"),
        (linux_header()[..0x210].to_vec(), "truncated bzImage"),
        (linux_header()[..30_000].to_vec(), "truncated bzImage"),
        (patched(linux_header(), &[(0x206, &[1])]), "boot protocol is 2.01"),
        (patched(vec![0; 4096], &[(0, b"MZ"), (0x38, b"ARM\x64")]), "arm64 Image"),
        (patched(elf.clone(), &[(18, &[183])]), "arm64"),
        (patched(elf.clone(), &[(16, &[1])]), "module"),
        (patched(elf.clone(), &[(120 + 24, &[0xff; 8])]), "above 3 GiB"),
        (gzipped, "gzip-compressed"),
        (b"07070100000001000041ED".to_vec(), "initrd"),
        (b"#!/bin/sh\n".to_vec(), "text"),
    ];
    for (content, seems) in files {
        let path = scratch.file("kernel", content);
        tandem(&["--kernel", &path]).assert_refused(&[&path, seems]);
    }
    nix::unistd::mkfifo(scratch.path("fifo").as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
    tandem(&["--kernel", TANDEM]).assert_refused(&[TANDEM, "user space"]);
    for (name, seems) in
        [("", "directory"), ("missing", "No such file"), ("fifo", "not a regular file")]
    {
        let path = scratch.path(name);
        tandem(&["--kernel", &path]).assert_refused(&["kernel", &path, seems]);
        tandem(&["--kernel", PUPPET, "--initrd", &path]).assert_refused(&["initrd", &path, seems]);
    }
}

#[test]
fn what_does_not_fit_is_refused_with_a_size_that_does() {
    let scratch = Scratch::new();
    let initrd = scratch.file("initrd", vec![1; 9 << 20]);
    let refused = tandem(&["--kernel", PUPPET, "--initrd", &initrd, "--memory", "8M"]);
    refused.assert_refused(&["initrd", "8 MiB", "--memory 11M"]);
    Puppet::start(&["--initrd", &initrd, "--memory", "11M"]).power_off();

    let linux = scratch.file("linux", linux_header());
    tandem(&["--kernel", &linux, "--memory", "40"]).assert_refused(&["does not fit in 40 MiB"]);
    std::fs::File::create(&initrd).unwrap().set_len(2 << 30).unwrap();
    tandem(&["--kernel", &linux, "--initrd", &initrd, "--memory", "8G"])
        .assert_refused(&[&initrd, "too large"]);
}

#[test]
fn a_value_out_of_range_is_named() {
    let scratch = Scratch::new();
    let (socket, precious) = (scratch.path("link"), scratch.file("precious", "data"));
    let too_many_links = ["--mbox-peer", &socket].repeat(17);
    let cases: [(&[&str], &str); 10] = [
        (&["--cpus", "0"], "not 0"),
        (&["--cpus", "65"], "1 to 64 vCPUs"),
        (&["--memory", "0"], "0 bytes"),
        (&["--memory", "9T"], "9 TiB"),
        (&["--memory", "4097k"], "4097 KiB"),
        (&["--mbox-peer", &socket, "--shm", "3M"], "3 MiB"),
        (&["--mbox-peer", &socket, "--shm", "2K"], "2 KiB"),
        (&["--mbox-peer", &precious], "not a socket"),
        (&["--mbox-peer", "/missing/link"], "/missing/link"),
        (&too_many_links, "at most 16 links"),
    ];
    for (arguments, named) in cases {
        let finished = Process::guest(PUPPET, arguments).finish();
        finished.assert_refused(&[named]);
        finished.assert_ended(125, "failed");
    }
    tandem(&["--kernel", PUPPET, "--result", "/missing/result"])
        .assert_refused(&["/missing/result"]);
    tandem(&["--kernel", &precious, "--result", &precious]).assert_refused(&["it is the kernel"]);
    assert_eq!(std::fs::read(&precious).unwrap(), b"data");
    assert_eq!(scratch.names(), ["precious"]);
}

#[test]
fn wrong_usage_gives_2() {
    assert_has(&tandem(&[]).assert_status(2).stderr, "--kernel");
    for [option, value] in [
        ["--mode", "fast"],
        ["--memory", "lots"],
        ["--timeout", "soon"],
        ["--mbox-peer", "s,side=2"],
    ] {
        assert_has(&tandem(&["--kernel", PUPPET, option, value]).assert_status(2).stderr, value);
    }
}

/// On hardware the made-up kernel runs, and crashes or spins.
#[test]
fn linux_on_a_software_kvm_is_refused_if_it_may_not_move() {
    let scratch = Scratch::new();
    let finished = tandem(&[
        "--kernel",
        &scratch.file("linux", linux_header()),
        "--timeout",
        "1",
        "--no-emulate",
    ]);
    let is_software =
        tandem::Host::probe().unwrap().virtualization == tandem::Virtualization::Software;
    assert_eq!(finished.stderr.contains("cannot run Linux"), is_software);
    if is_software {
        finished.assert_refused(&["tandem with-kvm"]);
    }
}

#[test]
fn a_unit_or_a_keyword_in_capitals_means_the_same() {
    let scratch = Scratch::new();
    let socket = scratch.path("link");
    let link = format!("{socket},mode=SIMPLE,shm=64k");
    let options =
        ["--timeout", "300MS", "--memory", "8m", "--on-reset", "END", "--mbox-peer", &link];
    let finished = Process::guest(PUPPET, &options).finish();
    let mailbox = &finished.assert_ended(124, "timeout").result["mailboxes"][0];
    assert_eq!((&mailbox["mode"], &mailbox["shm_bytes"]), (&"simple".into(), &65536.into()));
    // A thousandth of a month would outlast the test's patience.
    tandem(&["peer", &socket, "--shm", "64k", "--timeout", "0.001M"]).assert_status(124);
    tandem(&["pingpong", "--mode", "BOTH", "--iterations", "1", "--timeout", "100S"])
        .assert_status(0);
    tandem(&["broker", &socket, "--shm", "3m"]).assert_refused(&["3 MiB"]);
    assert_has(
        &tandem(&["--kernel", PUPPET, "--share", ".:/m:ROO"]).assert_status(2).stderr,
        "/m:ROO",
    );
}

#[test]
fn exec_on_a_guest_that_is_not_linux_is_refused() {
    tandem(&["--kernel", PUPPET, "--exec", "true"]).assert_refused(&["not Linux"]);
}

//! Remote processors that Linux loads and starts.

use tandem::{Guest, Remoteproc};

use crate::support::exec::output_of;
use crate::support::findings::Reported;
use crate::support::process::{Process, command};
use crate::support::rpmsg::built_firmware;
use crate::support::{Scratch, assert_has, count, prepared};

const REMOTE: &str = "/sys/class/remoteproc/remoteproc0";

/// A strict guest that starts among the tests' firmware and programs.
fn start(command: &str, more: &[&str]) -> Process {
    let share = format!("{}:/m:ro", prepared("FIRMWARE"));
    let ours = [
        "--cmdline",
        "quiet",
        "--boot-timeout",
        "600",
        "--strict",
        "--share",
        &share,
        "--exec",
        command,
    ];
    Process::guest(&prepared("GUEST"), &[&ours, more].concat())
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn linuxs_sample_driver_completes_with_the_template_in_each_mode() {
    let [simple, receive, both] = ["simple", "receive", "both"]
        .map(|mode| format!("{},mode={mode}", built_firmware("template.elf")));
    let command = r#"insmod sample/rpmsg_client_sample.ko
        until [ "$(dmesg | grep -c goodbye)" = 3 ]; do sleep 0.1; done
        dmesg | grep -c 'incoming msg'; cat /sys/class/remoteproc/*/name
        stty -F /dev/ttyRPMSG2 raw -echo; (exec 3<>/dev/ttyRPMSG2; echo by tty >&3; head -n 1 <&3)
        cat /sys/kernel/debug/remoteproc/remoteproc1/trace0; rmmod rpmsg_client_sample tandem_rproc"#;
    let options = ["--remoteproc", &simple, "--remoteproc", &receive, "--remoteproc", &both];
    let finished = start(command, &options).finish();
    assert_eq!(
        finished.assert_status(0).text(),
        "300\ntemplate\ntemplate-2\ntemplate-3\nby tty\nthe firmware has started\n"
    );
    assert_has(&finished.stderr, "[template-3] ready\n");
    let modes = finished.result["mailboxes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["mode"].as_str().unwrap());
    assert_eq!(Vec::from_iter(modes), ["simple", "receive", "both"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_firmware_can_be_changed_and_a_bad_one_is_refused_with_the_cause() {
    let command = format!(
        r#"try() {{ echo $1 >{REMOTE}/firmware; echo start >{REMOTE}/state; }} 2>/dev/null
        cp rust.elf /lib/firmware; cp /bin/busybox /lib/firmware/tableless; head -c 5000 c.elf >/lib/firmware/cut
        cp c.elf /lib/firmware/arm; printf '\50' | dd of=/lib/firmware/arm bs=1 seek=18 conv=notrunc status=none
        echo stop >{REMOTE}/state; try cut; try arm; try tableless; dmesg; try rust.elf && ./rpmsg traffic 100"#
    );
    let finished = start(&command, &["--remoteproc", &built_firmware("c.elf")]).finish();
    for cause in ["ELF machine 40", "no usable resource table"] {
        assert_has(&finished.assert_status(0).text(), cause);
    }
    assert_eq!(finished.text().matches("Boot failed").count(), 3);
    assert_eq!(finished.stderr, "[c] serving\n[c] serving\n");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn each_crash_is_a_finding_and_gdb_reads_the_fault_from_the_core_dump() {
    let (scratch, firmware) = (Scratch::new(), built_firmware("c.elf"));
    let line = r#"for command in f x r j; do
            ./rpmsg traffic 7 >/dev/null; printf cmd$command >/dev/rpmsg0
            until cp /sys/class/devcoredump/*/data /out/$command 2>/dev/null; do sleep 0.05; done
            echo >"$(echo /sys/class/devcoredump/*/data)"
            while [ -e /sys/class/devcoredump/devcd* ]; do sleep 0.05; done
        done; ./rpmsg traffic 7"#;
    let (out, report) = (format!("{}:/out", scratch.path("")), scratch.path("report"));
    let finished =
        start(line, &["--remoteproc", &firmware, "--share", &out, "--junit", &report]).finish();
    let reported = Reported::read(finished, &report);
    reported.assert(122, &["remote_crash"; 4], &[]);
    for evidence in ["address 0xdead00000", "FAIL: as asked", "asked for a reset"] {
        assert_has(&reported.junit, evidence);
    }

    let questions = ["-nx", "-batch", "-ex", "p/x last_fault.address", "-ex", "p messages_seen"];
    let shown =
        Process::spawn(command("gdb", &questions).args([firmware, scratch.path("f")])).finish();
    assert_has(&shown.text(), "$1 = 0xdead00000\n$2 = 9\n");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_remote_follows_its_guest_and_outlives_any_use_of_its_registers() {
    let guest = Guest::builder(prepared("GUEST"))
        .cmdline("quiet")
        .share(tandem::Share::new(prepared("FIRMWARE")))
        .remoteproc(Remoteproc::new(built_firmware("rust.elf")).memory_bytes(4 << 20))
        .sandbox(true)
        .strict(false)
        .start()
        .unwrap();
    let run = |command: &str| output_of(&guest, command);
    run("./rpmsg traffic 50");
    guest.pause();
    guest.restart().unwrap();
    guest.resume();
    run("./rpmsg traffic 50 && rmmod tandem_rproc");
    let (name, console) = guest.remote_consoles().next().unwrap();
    assert_eq!((name, console.last_lines(5)), ("rust", vec!["serving".into(); 2]));

    let states = run("bar=$(($(head -c 18 /sys/bus/pci/devices/0000:00:01.0/resource)))
        for command in 1 2 3; do
            devmem $((bar + 0x208)) 32 0xfffffff0; devmem $((bar + 0x20c)) 32 $command
            until [ $(devmem $((bar + 0x204))) = 0x00000002 ]; do sleep 0.01; done
        done
        modprobe tandem_rproc && ./rpmsg traffic 50 >/dev/null && devmem $((bar + 0x204))");
    assert_eq!(states, "0x00000001\n");
}

/// `scripts/soak` runs these at their full size.
mod long_counts {
    use super::*;

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn no_message_is_lost_repeated_or_reordered() {
        for (firmware, messages) in
            [("c.elf", count(2000, 200_000)), ("rust.elf", count(2000, 70_000))]
        {
            let command = format!("./rpmsg traffic {messages}");
            let finished = start(&command, &["--remoteproc", &built_firmware(firmware)]).finish();
            let shortages: u32 = finished.assert_status(0).text().trim().parse().unwrap();
            println!("{messages} messages with {firmware}; the buffers ran out {shortages} times");
            assert!(shortages > 0);
        }
    }

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn the_service_comes_back_after_each_stop_and_crash_and_nothing_leaks() {
        let rounds = count(5, 100);
        // The first rounds fill the caches of both kernel and VMM.
        let command = format!(
            "set -e; echo disabled >{REMOTE}/coredump
            for rounds in 3 {rounds}; do
                ./rpmsg stop $rounds; ./rpmsg crash $rounds
                echo $(find /sys/devices | wc -l) done; read line
            done"
        );
        let options =
            ["--remoteproc", &built_firmware("c.elf"), "--allow", "remote_crash", "--stdin"];
        let mut guest = start(&command, &options);
        let devices = |line: String| line.split_whitespace().next().unwrap().to_owned();
        let (before, held) = (devices(guest.stdout.until("done\n")), guest.held());
        guest.send("\n");
        assert_eq!(devices(guest.stdout.until("done\n")), before);
        guest.assert_holds_no_more_than(held);
        guest.send("\n");
        let finished = guest.finish();
        assert_eq!(finished.assert_status(0).result["findings"][0]["count"], 3 + rounds);
    }
}

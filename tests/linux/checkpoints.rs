//! Checkpoints of Linux guests, repeated runs, and the boot cache.

use std::time::SystemTime;

use tandem::{Mode, Remoteproc, Share, System};

use crate::kernel::{linux, tandem_with_linux};
use crate::support::control::Control;
use crate::support::exec::run;
use crate::support::process::{Process, TANDEM, command};
use crate::support::rpmsg::built_firmware;
use crate::support::system::Project;
use crate::support::{MODES, PATIENCE, Scratch, assert_has, count, eventually, prepared};

/// `scripts/soak` runs this at its full size.
mod long_counts {
    use super::*;

    /// A job that makes exchanges until /stop is there. One that fails leaves the reader of /ended waiting.
    const TRAFFIC: &str = "rm -f /stop /ended /rounds; mkfifo /ended
        (set -e; until [ -e /stop ]; do echo run >/proc/mbox_pp/control; echo >>/rounds; done; echo >/ended) &
        until [ -e /rounds ]; do usleep 1000; done";

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn a_pair_that_is_restored_to_the_middle_of_traffic_loses_and_leaks_nothing() {
        let (kernel, cmdline) =
            (prepared("GUEST"), "quiet mbox_pp.iterations=20 mbox_pp.timeout_ms=100000");
        let guest = |name| format!("[guest.{name}]\nkernel = {kernel:?}\ncmdline = {cmdline:?}\n");
        let link = |mode| format!("[link.{mode}]\nguests = ['a', 'b']\nmode = '{mode}'\n");
        let project = Project::new(&[guest("a"), guest("b"), MODES.map(link).concat()].concat());
        let tandem = project.start(&["--control", "ctl"]);
        let mut control = Control::connect(&project.folder.path("ctl"));
        for (slot, mode) in MODES.into_iter().enumerate() {
            let choose = format!("echo {slot} >/sys/module/mbox_pp/parameters/link");
            control.run("b", &choose);
            control.run("a", &format!("{choose}; {TRAFFIC}"));
            control.tell("checkpoint");
            let mut held = None;
            for round in 0..count(5, 203) {
                control.tell("restore");
                let exchanges = control
                    .run("a", "[ ! -e /stop ] && : >/stop && read end </ended && wc -l </rounds");
                // With one vector for all events, an interrupt may stand for several.
                if mode != Mode::Simple {
                    let interrupts = format!(
                        "awk '/:0{}.0/ && /tandem-data0/ {{ print $2 }}' /proc/interrupts",
                        slot + 1
                    );
                    let counts =
                        ["a", "b"].map(|it| control.run(it, &interrupts).parse::<u32>().unwrap());
                    assert_eq!(counts, [20 * exchanges.parse::<u32>().unwrap(); 2], "in {mode}");
                }
                held = held.or((round == 2).then(|| tandem.held()));
            }
            tandem.assert_holds_no_more_than(held.unwrap());
        }
        control.tell("finish");
        tandem.finish().assert_status(0);
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn files_clocks_findings_and_a_remote_processor_come_back() {
    let scratch = Scratch::new();
    scratch.file("open", "one\ntwo\n");
    let guest = linux()
        .cmdline("quiet")
        .cpus(2)
        .share(Share::new(prepared("FIRMWARE")).read_only())
        .share(Share::new(scratch.path("")).at("/out"))
        .remoteproc(Remoteproc::new(built_firmware("c.elf")))
        .sandbox(true);
    let system = System::builder().guest("a", guest).start().unwrap();
    let guest = system.guest("a").unwrap();
    run(
        guest,
        "mkfifo /go /line; (exec </out/open; read go </go; head -n 1 >/line) & ./rpmsg traffic 20",
    );
    let uptime = || run(guest, "cut -d ' ' -f 1 /proc/uptime").parse::<f64>().unwrap();
    let before = uptime();
    system.checkpoint().unwrap();
    let remote = "/sys/class/remoteproc/remoteproc0/state";
    for change in [&format!("echo stop >{remote}"), "./rpmsg stop 1", "reboot"] {
        assert_eq!(run(guest, "[ ! -e /written ] && : >/written && echo >/go && cat /line"), "one");
        let _ = std::fs::remove_file(scratch.path("open"));
        match change {
            "reboot" => guest.restart().unwrap(),
            _ => drop(run(guest, change)),
        }
        system.restore().unwrap();
        assert!(uptime() > before);
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let (earliest, date) = (now(), run(guest, "date +%s").parse().unwrap());
        assert!((earliest..=now() + 1).contains(&date));
        run(guest, "./rpmsg traffic 20");
    }
    guest.run("printf cmdx >/dev/rpmsg0", PATIENCE).ok();
    eventually("the remote has crashed", || !guest.findings().is_empty());
    system.restore().unwrap();
    run(guest, "./rpmsg traffic 20");
    let verdict = system.finish();
    assert!(verdict.passed() && verdict.members[0].findings.is_empty(), "{verdict}");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn each_run_starts_from_one_boot_and_the_first_failure_ends_them() {
    let scratch = Scratch::new();
    let script = "[ ! -e /written ] && : >/written && cat /proc/sys/kernel/random/boot_id && echo >>runs && [ $(wc -l <runs) != 4 ]";
    let share = scratch.path("");
    let finished = tandem_with_linux(&[
        "--cmdline",
        "quiet",
        "--share",
        &share,
        "--exec",
        script,
        "--repeat",
        "9",
    ]);
    assert_has(&finished.assert_status(1).stderr, "tandem: run 4 of 9 did not pass");
    assert_eq!(finished.text().lines().count(), 4);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_boot_cache_serves_the_same_inputs_only_and_mends_a_damaged_entry() {
    let scratch = Scratch::new();
    let (cache, kernel) = (scratch.path("cache"), prepared("GUEST"));
    let start = |initrd: &str, script: &str| {
        let mut tandem =
            command(TANDEM, &["--kernel", &kernel, "--cmdline", "quiet", "--memory", "96"]);
        tandem.args([
            "--initrd",
            initrd,
            "--boot-cache",
            &cache,
            "--share",
            &scratch.path(""),
            "--exec",
            script,
        ]);
        Process::spawn(&mut tandem)
    };
    let is_from_cache = |run: Process, output: &str| {
        let finished = run.finish();
        assert_eq!(finished.assert_status(0).text(), output);
        finished.stderr.contains("starting from the boot cache")
    };
    let entries = || {
        let files = std::fs::read_dir(&cache).unwrap().map(|it| it.unwrap().path());
        Vec::from_iter(files.filter(|it| it.extension().is_some_and(|it| it == "boot")))
    };
    // Linux takes zeroes for an archive that is empty.
    let initrd = scratch.file("initrd", [0; 512]);
    let at_once = [start(&initrd, "echo 1"), start(&initrd, "echo 1")];
    at_once.into_iter().for_each(|run| _ = is_from_cache(run, "1\n"));
    scratch.file("later", "2\n");
    assert!(is_from_cache(start(&scratch.file("copy", [0; 512]), "cat later"), "2\n"));

    let [entry] = &entries()[..] else { panic!("{:?}", entries()) };
    std::fs::File::options().write(true).open(entry).unwrap().set_len(1 << 20).unwrap();
    assert!(!is_from_cache(start(&initrd, "echo 3"), "3\n"));
    assert!(is_from_cache(start(&initrd, "echo 4"), "4\n"));
    assert!(!is_from_cache(start(&scratch.file("initrd", [0; 1024]), "echo 5"), "5\n"));
    assert_eq!(entries().len(), 2);
}

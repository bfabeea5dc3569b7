//! Faults on the links of Linux guests.

use crate::kernel::tandem_with_linux;
use crate::support::process::Process;
use crate::support::relay::RELAY;
use crate::support::rpmsg::built_firmware;
use crate::support::system::Project;
use crate::support::{MODES, assert_has, count, prepared};

/// `scripts/soak` runs these at their full size.
mod long_counts {
    use super::*;

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn a_planted_race_in_a_driver_passes_plain_runs_and_chaos_finds_it() {
        let (kernel, modules) = (prepared("GUEST"), prepared("MODULE"));
        let project = Project::new(&format!(
            "[guest.linux]\nkernel = {kernel:?}\ncmdline = 'quiet tandem_modules=tandem_mbox'\nshare = '{modules}:ro'
            exec = 'insmod eager.ko'
            [guest.mcu]\nkernel = {RELAY:?}\nmemory = 4\ncmdline = 'eager 11'
            [link.bus]\nguests = ['linux', 'mcu']"
        ));
        project.run(&["--repeat", &count(10, 100).to_string()]).assert_status(0);
        let found = project.run(&["--chaos", "--repeat", "1000"]);
        assert_has(&found.assert_status(122).stderr, "tandem: it fails with ");
        let replay = Project::replay(&found);
        let fails = |_: &u32| project.run_again(&replay).status == Some(122);
        assert!((0..count(1, 10)).filter(fails).count() >= count(1, 9) as usize, "{replay}");
    }

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn our_mailbox_driver_survives_chaos() {
        let script = "for link in 0 1 2; do
            echo $link >/sys/module/mbox_pp/parameters/link; echo run >/proc/mbox_pp/control || exit; done";
        let cmdline = "quiet mbox_pp.iterations=10 mbox_pp.timeout_ms=100000";
        let kernel = prepared("GUEST");
        let mut tables = format!(
            "[guest.linux]\nkernel = {kernel:?}\ncmdline = {cmdline:?}\nexec = {script:?}\n"
        );
        for mode in MODES {
            tables += &crate::support::node::node(&mode.to_string(), "echo:1", "");
            tables += &format!("[link.{mode}]\nguests = ['linux', '{mode}']\nmode = '{mode}'\n");
        }
        let seeds = count(5, 200);
        let finished =
            Project::new(&tables).run(&["--chaos", "--seed", "1", "--repeat", &seeds.to_string()]);
        assert_eq!(finished.assert_status(0).result["seed"], seeds);
    }

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn our_remoteproc_driver_survives_chaos_and_a_late_driver_ok() {
        let (share, seeds) = (format!("{}:ro", prepared("FIRMWARE")), count(5, 200).to_string());
        let guest = [
            "--cmdline",
            "quiet",
            "--strict",
            "--share",
            &share,
            "--remoteproc",
            &built_firmware("c.elf"),
        ];
        let faults =
            ["--chaos", "--seed", "1", "--fault", "late_driver_ok,time=100ms", "--repeat", &seeds];
        let script = ["--exec", "./rpmsg traffic 100 && ./rpmsg stop 1"];
        let finished =
            Process::guest(&prepared("GUEST"), &[&guest[..], &faults, &script].concat()).finish();
        let faults = finished.assert_status(0).result["faults"].as_array().unwrap();
        assert!(
            faults.iter().any(|it| it["remote"] == "c")
                && faults.iter().any(|it| it["action"] == "late_driver_ok")
        );
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn linux_finds_the_entry_of_its_ring_that_a_fault_has_corrupted() {
    let script = "until dmesg | grep 'out of range'; do printf hello >/dev/rpmsg0; usleep 10000; done 2>/dev/null";
    let guest = ["--cmdline", "quiet", "--remoteproc", &built_firmware("c.elf"), "--exec", script];
    let finished = tandem_with_linux(&[&guest[..], &["--fault", "corrupt_descriptor"]].concat());
    assert_has(&finished.assert_status(0).text(), "id 4294967295 out of range");
}

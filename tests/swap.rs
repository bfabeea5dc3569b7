//! Linux guests that the host keeps swapping out. They run in an emulated host with swap.

mod support;

use std::process::Stdio;

use support::cgroup::Cgroup;
use support::process::{Process, TANDEM, tandem};
use support::{Scratch, assert_has, prepared};

/// A guest of 128 MiB that runs `command`, in a VMM that may have 70.
fn squeezed(group: &Cgroup, command: &str, more: &[&str]) -> Process {
    let (kernel, share) = (prepared("GUEST"), prepared("PROGRAMS") + ":ro");
    let mut vmm = group.command(TANDEM);
    vmm.args(["--kernel", &kernel, "--memory", "128", "--share", &share, "--exec", command]);
    vmm.args(["--cmdline", "quiet mbox_pp.iterations=10000 mbox_pp.timeout_ms=100000"]).args(more);
    let scratch = Scratch::new();
    vmm.args(["--result", &scratch.path("result")]);
    vmm.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Process::spawn_in(&mut vmm, scratch)
}

#[test]
#[ignore = "needs the emulated host with swap; scripts/test runs it"]
fn the_guest_hears_of_page_faults_only_with_the_feature_on_and_its_memory_holds() {
    assert_has(&tandem(&["doctor"]).text(), "async page faults  work");
    let count = "awk '/HYP/ { print $2 }' /proc/interrupts";
    for (switch, lines) in [(&[][..], 2), (&["--async-pf", "off"], 0)] {
        let group = Cgroup::new("faults", 70).unwrap();
        let command = format!("{count}; ./pressure 70 both=1 check >/dev/null && {count}");
        let finished = squeezed(&group, &command, switch).finish();
        let text = finished.assert_status(0).text();
        let counts: Vec<u64> = text.lines().map(|count| count.parse().unwrap()).collect();
        assert!(counts.len() == lines && counts.is_sorted_by(|a, b| a + 100 < *b), "{text}");

        let result = &finished.result;
        assert_eq!(result["tuning"]["async_pf"], lines > 0);
        let memory = &result["memory"];
        let [resident, swapped] =
            ["resident_bytes", "swapped_bytes"].map(|it| memory[it].as_u64().unwrap());
        assert!(0 < resident && resident <= 70 << 20 && swapped > 0, "{memory}");
        let [count, least, greatest, total] =
            ["count", "least_wait_ns", "greatest_wait_ns", "total_wait_ns"]
                .map(|it| memory["page_faults"][it].as_u64().unwrap());
        assert!(
            count > 100 && 0 < least && (count * least..count * greatest).contains(&total),
            "{memory}"
        );
    }
}

#[test]
#[ignore = "needs the emulated host with swap; scripts/test runs it"]
fn a_pair_under_pressure_makes_10000_round_trips_and_loses_none() {
    let (groups, scratch) =
        (["ping", "echo"].map(|it| Cgroup::new(it, 70).unwrap()), Scratch::new());
    let link = ["--mbox-peer", &scratch.path("link"), "--lock-shm"];
    let squeeze =
        "mkfifo /tmp/full; ./pressure 70 say=full walk=1000 >/tmp/full & head -1 /tmp/full";
    let counts = "awk '/HYP|tandem-data0/ { print $2 }' /proc/interrupts | xargs";
    // `tq cat` tells the other guest when it is time.
    let mut echo = squeezed(
        &groups[1],
        &format!("{squeeze}; tq cat </dev/null; tq -c 2 cat -l; {counts}"),
        &link,
    );
    let mut ping = squeezed(
        &groups[0],
        &format!(
            "{squeeze}; tq cat -l; \
            echo run >/proc/mbox_pp/control & while kill -0 $! 2>/dev/null; do \
            sleep 5; echo running; done; wait $! && tq -c 2 cat </dev/null && {counts}"
        ),
        &link,
    );
    echo.stdout.until("full\n");
    assert_has(&echo.proc("status").replace(' ', ""), "VmLck:\t2048kB");
    ping.stdout.until("full\n");
    let last = std::iter::repeat_with(|| ping.stdout.until("\n")).find(|line| line != "running");
    for counts in [last.unwrap(), echo.stdout.until("\n")] {
        let (round_trips, page_faults) = counts.split_once(' ').unwrap();
        assert!(round_trips == "10000" && page_faults.parse::<u64>().unwrap() > 100, "{counts}");
    }
    [ping, echo].into_iter().for_each(|process| _ = process.finish().assert_status(0));
}

#[test]
#[ignore = "mounts a file system in the emulated host; scripts/test runs it"]
fn a_memory_file_on_a_full_tmpfs_ends_the_run_with_the_cause() {
    // Only the emulated host gives a group, so this mounts nothing on a real machine.
    let (group, scratch) = (Cgroup::new("tmpfs", 512).unwrap(), Scratch::new());
    let script = r#"mount -t tmpfs -o size=64k none "$0" && "$@" --ivshmem-plain "$0/file,size=1M"
        status=$?; umount "$0"; exit $status"#;
    let board = concat!(env!("OUT_DIR"), "/board.elf");
    let mut run = group.command("sh");
    run.args(["-c", script, &scratch.path(""), TANDEM, "--kernel", board]);
    let output = run.args(["--cmdline", "use_all_memory", "--timeout", "100"]).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(125), "{errors}");
    assert!(errors.contains("shared memory: No space left on device"), "{errors}");
}

//! A broken module cannot pass. tests/debug_kernel.rs has the faults that only that kernel sees.

use tandem::{ErrorKind, FindingKind, Guest, Outcome, Share, TestStatus};

use crate::support::findings::Reported;
use crate::support::node::NODE;
use crate::support::process::{Process, tandem, tandem_with_result};
use crate::support::system::Project;
use crate::support::{PATIENCE, Scratch, assert_has, prepared};

const NULL_POINTER: &str = "BUG: kernel NULL pointer dereference";
pub const TEA: &str = "faulty: out of tea";
/// The threshold is lowered only after the boot, which can stall for that long on a slow host.
const LOCK_UP: &str = "echo 1 >/proc/sys/kernel/watchdog_thresh && insmod faulty.ko on_load=lockup";

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn an_oops_or_a_bug_is_123_whatever_the_command_says() {
    Reported::of("insmod faulty.ko on_load=oops; true", &["--cmdline", "loglevel=0"])
        .assert(123, &["oops"], &[NULL_POINTER, "Call Trace:"])
        .finished
        .assert_ended(123, "finding");
    Reported::of("insmod faulty.ko on_load=bug", &[]).assert(123, &["oops"], &["kernel BUG at"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn other_findings_are_shown_and_fail_a_strict_run_unless_its_command_has_failed() {
    let unload = "insmod faulty.ko on_unload=warn && exec rmmod faulty";
    Reported::of(unload, &[]).assert(0, &["warning"], &[TEA, "Call Trace:"]);
    Reported::of(unload, &["--strict", "--allow", "warning:milk"]).assert(
        122,
        &["warning"],
        &[TEA],
    );
    let command = format!("{LOCK_UP}; exit 7");
    Reported::of(&command, &["--strict"]).assert(7, &["stall"], &["soft lockup - CPU"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_soft_lockup_fails_a_strict_run_on_our_kernel_and_on_debians() {
    let stock = ["--initrd", &prepared("STOCK_FAULTY"), "--strict"];
    Reported::of(LOCK_UP, &["--strict"]).assert(122, &["stall"], &["soft lockup - CPU"]);
    let reported = Reported::of_kernel(&prepared("STOCK"), LOCK_UP, &stock);
    reported.assert(122, &["stall"], &["soft lockup - CPU"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn an_allowed_finding_and_a_programs_text_fail_nothing() {
    let command = format!(
        "dmesg -n 8 && insmod faulty.ko on_load=warn; for to in stdout stderr console kmsg; do \
            echo '{NULL_POINTER}' >/dev/$to; done"
    );
    let options = ["--strict", "--allow", "WARNING:out of tea"];
    let reported = Reported::of(&command, &options);
    let finished = &reported.assert(0, &["warning"], &[]).finished;
    assert_eq!(finished.stderr, format!("{NULL_POINTER}\n"));
    assert_eq!(finished.result["findings"][0]["allowed"], true);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_flood_hides_no_finding() {
    let reported =
        Reported::of("insmod faulty.ko on_load=warn,flood", &["--cmdline", "loglevel=0"]);
    reported.assert(0, &["warning", "warning"], &["has had a warning", "log_buf_len"]);
    let from_a_program = "insmod faulty.ko on_load=warn; echo on >/proc/sys/kernel/printk_devkmsg; \
        for i in $(seq 3000); do echo \"message $i of a flood from a program\"; done >/dev/kmsg";
    Reported::of(from_a_program, &["--strict"]).assert(122, &["warning"], &[TEA]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_log_that_is_turned_off_is_a_warning() {
    let options = ["--strict", "--cmdline", "printk.devkmsg=off"];
    let reported = Reported::of("insmod faulty.ko on_load=ktap", &options);
    reported.assert(122, &["warning"], &["log cannot be read"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn each_ktap_case_is_a_junit_case_and_an_open_plan_fails() {
    let reported = Reported::of("insmod faulty.ko on_load=ktap,open_plan", &["--strict"]);
    reported.assert(122, &["test_failed"; 2], &["teapot: it is empty", "2 cases, and 1 came"]);
    let names = ["kettle", "teapot:failure", "milk:skipped", "kettle", "(plan):failure"];
    assert_eq!(reported.cases[1..], names.map(|name| format!("tandem.guest/{name}")));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_kselftest_from_the_kernels_tree_gives_its_cases() {
    let share = format!("{}:/k:ro", prepared("KSELFTEST"));
    let reported = Reported::of("/k/sas", &["--share", &share, "--tap", "--strict"]);
    let output = reported.assert(0, &[], &[]).finished.text();
    let passed = output.lines().filter_map(|line| line.strip_prefix("ok ")?.split_once(' '));
    let names = Vec::from_iter(passed.map(|(_, name)| format!("tandem.guest/{name}")));
    assert_eq!((names.len(), &names[..]), (3, &reported.cases[1..]));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn debians_kernel_gives_the_same_findings() {
    let command = "for fault in warn ktap lockup oops; do insmod faulty.ko on_load=$fault; rmmod faulty; done";
    let options = ["--initrd", &prepared("STOCK_FAULTY"), "--cmdline", "watchdog_thresh=1"];
    let reported = Reported::of_kernel(&prepared("STOCK"), command, &options);
    // In the emulated host, this kernel's boot can be a lockup by so short a measure.
    let mut kinds = reported.kinds();
    kinds.drain(..kinds.iter().take_while(|&&kind| kind == "stall").count());
    assert_eq!(kinds, ["warning", "test_failed", "stall", "oops"]);
    reported.assert(123, &reported.kinds(), &[TEA, "it is empty", NULL_POINTER]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn debians_kernel_gives_a_bug_and_a_failed_case_their_own_statuses() {
    let run = |fault: &str| {
        let options = ["--initrd", &prepared("STOCK_FAULTY"), "--strict"];
        let command = format!("insmod faulty.ko on_load={fault}; true");
        Reported::of_kernel(&prepared("STOCK"), &command, &options)
    };
    run("bug").assert(123, &["oops"], &["kernel BUG at", "invalid opcode"]);
    let names = ["kettle", "teapot:failure", "milk:skipped"];
    assert_eq!(
        run("ktap").assert(122, &["test_failed"], &["it is empty"]).cases[1..],
        names.map(|name| format!("tandem.guest/{name}"))
    );
}

/// The firmware passes long before this quiet kernel has warned, or started its agent.
#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn debians_kernel_fails_a_pair_by_a_warning_while_it_boots_to_serve() {
    let cmdline = "quiet rdinit=/bin/sh -- -c \"insmod faulty.ko on_load=warn; exec /init\"";
    let (kernel, initrd) = (prepared("STOCK"), prepared("STOCK_FAULTY"));
    let firmware = ["--a-kernel", NODE, "--a-cmdline", "say:ok", "--a-expect", "ok"];
    let linux = ["--b-kernel", &kernel, "--b-initrd", &initrd, "--b-cmdline", cmdline];
    assert_b_warns(&[&firmware[..], &linux, &["--boot-timeout", "120"]].concat());
}

/// Runs a strict pair, which the warning of its guest b must fail.
#[track_caller]
fn assert_b_warns(options: &[&str]) {
    let scratch = Scratch::new();
    let report = scratch.path("report");
    let finished =
        tandem_with_result(&[&["pair", "--strict", "--junit", &report], options].concat());
    assert_has(&finished.assert_ended(122, "finding").stderr, &format!("[b] {TEA}"));
    assert_eq!(finished.result["findings"][0]["guest"], "b");
    let cases = Reported::read(finished, &report).cases;
    assert_eq!(cases, ["tandem.pair/a", "tandem.pair/b:failure"]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_warning_in_the_serving_guest_fails_a_strict_pair_by_its_name() {
    let (scratch, share) = (Scratch::new(), format!("{}:/m", prepared("FAULTY")));
    let done = format!("{}:/done", scratch.path(""));
    assert_b_warns(&[
        "--kernel",
        &prepared("GUEST"),
        "--cmdline",
        "loglevel=0",
        "--share",
        &share,
        "--share",
        &done,
        "--a-exec",
        "until test -e /done/b; do usleep 50000; done",
        "--b-cmdline",
        "-- sh -c \"insmod faulty.ko on_load=warn; touch /done/b; sleep 1000\"",
    ]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_serving_guest_that_ends_before_the_others_command_fails_even_a_lenient_pair() {
    for (end, said) in [("off", "powered off before"), ("reset", "asked for a reset")] {
        let linux = ["pair", "--a-kernel", &prepared("GUEST"), "--a-exec", "sleep 1000"];
        let finished = tandem(&[&linux[..], &["--b-kernel", NODE, "--b-cmdline", end]].concat());
        assert_has(&finished.assert_status(123).stderr, &format!("guest b: the guest {said}"));
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_system_is_strict_by_default_also_for_a_guest_that_powers_off() {
    let (kernel, faulty) = (prepared("GUEST"), prepared("FAULTY"));
    let cmdline = "loglevel=0 -- insmod faulty.ko on_load=warn";
    let table =
        format!("[guest.g]\nkernel = {kernel:?}\nshare = {faulty:?}\ncmdline = {cmdline:?}");
    let finished = Project::new(&table).run(&[]);
    assert_has(&finished.assert_ended(122, "finding").stderr, &format!("[g] {TEA}"));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_console_alone_shows_an_oops_of_a_guest_without_our_init() {
    let cmdline = "quiet rdinit=/bin/sh -- -c \"insmod /faulty.ko on_load=oops; poweroff -f\"";
    let options = ["--initrd", &prepared("STOCK_FAULTY"), "--cmdline", cmdline];
    let finished = Process::guest(&prepared("STOCK"), &options).finish();
    assert_has(&finished.assert_ended(123, "finding").stderr, NULL_POINTER);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_library_returns_each_failing_finding_once() {
    let builder = Guest::builder(prepared("GUEST")).cmdline("quiet").strict(true);
    let guest = builder.share(Share::new(prepared("FAULTY"))).start().unwrap();
    let error =
        guest.run("insmod faulty.ko on_load=warn on_unload=open_plan", PATIENCE).unwrap_err();
    assert!(error.kind() == ErrorKind::Finding && error.to_string().contains(TEA), "{error}");
    assert!(guest.run("rmmod faulty", PATIENCE).unwrap().status.success());
    assert_has(&guest.check_kernel(PATIENCE).unwrap_err().to_string(), "test_failed: the plan");
    guest.check_kernel(PATIENCE).unwrap();
    let statuses = Vec::from_iter(guest.test_results().iter().map(|test| test.status));
    assert_eq!(statuses, [TestStatus::Passed, TestStatus::Failed]);
    guest.type_text("poweroff\n").unwrap();
    assert!(
        matches!(guest.wait(), Outcome::Found(finding) if finding.kind == FindingKind::Warning)
    );
}

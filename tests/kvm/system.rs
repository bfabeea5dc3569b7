//! `tandem run` and `System`, with freestanding guests and outside processes.

use std::error::Error as _;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tandem::{ErrorKind, Guest, Outcome, Process, System, SystemLink};

use crate::support::node::{NODE, node, ring};
use crate::support::process::{TANDEM, tandem, tandem_with_result};
use crate::support::system::Project;
use crate::support::{EXCHANGE, PATIENCE, Scratch, assert_has, eventually, junit_cases};

fn shell(name: &str, script: &str, more: &str) -> String {
    format!("[process.{name}]\ncommand = ['sh', '-c', {script:?}]\n{more}\n")
}

#[test]
fn a_system_has_one_verdict_and_each_report_covers_all_members() {
    let project = Project::new(
        &[
            node("asker", "send:1 await:1", "expect = 'word 1'"),
            node("echo", "say:up echo:1", "mode = 'simple'"),
            "[link.control]\nguests = ['asker', 'echo']\n".into(),
            shell("tool", "echo out; echo err >&2; pwd; exit 3", "expect_status = 3"),
        ]
        .concat(),
    );
    let finished =
        project.run(&["--log-dir", "out", "--junit", "out/report.xml", "--trace", "out/trace"]);
    finished.assert_ended(0, "expected");
    let mut lines = Vec::from_iter(finished.text().lines().map(String::from));
    lines.sort();
    let folder = project.folder.path("").trim_end_matches('/').to_owned();
    assert_eq!(lines, ["[asker] word 1", "[echo] up", &format!("[tool] {folder}"), "[tool] out"]);
    assert_eq!(finished.stderr, "[tool] err\n");

    let read = |name: &str| std::fs::read_to_string(project.folder.path(name)).unwrap();
    assert_eq!([read("out/asker.log"), read("out/echo.log")], ["word 1\n", "up\n"]);
    assert_has(&read("out/tool.log"), "err\n");
    assert_has(&read("out/trace"), "link control, side 1 (simple)");
    assert_eq!(
        junit_cases(&project.folder.path("out/report.xml")),
        [["", "word 1\n", ""], ["", "up\n", ""], ["", &format!("out\n{folder}\n"), "err\n"]]
    );
    let (result, echo) = (&finished.result, &finished.result["guests"]["echo"]);
    assert_eq!(
        [&result["version"], &echo["version"], &echo["boots"], &echo["mailboxes"][0]["side"]],
        [1; 4]
    );
    assert_eq!([&echo["outcome"], &result["processes"]["tool"]["outcome"]], ["served", "expected"]);
}

#[test]
fn the_first_failure_ends_all_and_bears_its_members_name() {
    let waiter = node("waiter", "", "expect = 'never'");
    for (table, status, outcome, said) in [
        (node("bad", "crash", ""), 123, "triple_fault", "guest bad: the guest crashed"),
        (node("bad", "off", ""), 123, "ended_early", "guest bad: the guest powered off before"),
        (node("bad", "reset", ""), 123, "ended_early", "guest bad: the guest asked for a reset"),
        (node("bad", "exit:2", ""), 5, "debug_exit", "guest bad: the guest wrote 0x2"),
        (node("bad", "say:ok crash", "expect = 'ok'"), 123, "triple_fault", "guest bad: "),
        (node("bad", "say:oops", "fail_on = ['oops']"), 122, "unexpected", "guest bad: the line"),
        (node("bad", "", "timeout = 0.1"), 124, "timeout", "guest bad: the timeout"),
        (shell("bad", "exit 0", ""), 123, "ended_early", "process bad: "),
        (shell("bad", "exit 7", ""), 7, "exited", "process bad: "),
        (shell("bad", "kill -SEGV $$", "expect = 'ok'"), 139, "exited", "SIGSEGV"),
        (shell("bad", "printf no", "expect = 'ok'"), 122, "unexpected", "process bad: "),
        (shell("bad", "echo oops >&2; sleep 1000", "fail_on = 'oops'"), 122, "unexpected", "oops"),
        ("[process.bad]\ncommand = 'no such program'".into(), 125, "failed", "as a list"),
    ] {
        let project = Project::new(
            &[&waiter, &table, &shell("idle", "sleep 1000", "")].map(String::as_str).join("\n"),
        );
        let finished = project.run(&["--junit", "report"]);
        assert_has(&finished.stderr, said);
        finished.assert_ended(status, outcome);
        assert_eq!(finished.result["failed_member"], "bad");
        let marks = Vec::from_iter(
            junit_cases(&project.folder.path("report")).into_iter().map(|[it, ..]| it),
        );
        assert_eq!(marks, ["skipped", if status == 125 { "error" } else { "failure" }, "skipped"]);
    }
}

#[test]
fn what_a_process_does_while_it_is_ended_is_no_failure() {
    let stubborn = "trap 'echo error' TERM; echo ready; while :; do sleep 0.1; done";
    let stubborn = shell("p", stubborn, "expect = 'ready'\nfail_on = 'error'");
    let finished = Project::new(&(node("g", "", "") + &stubborn)).run(&[]);
    assert_has(&finished.assert_ended(0, "expected").text(), "[p] error");

    let folder = Scratch::new();
    let (ready, marker) = (folder.path("ready"), "trap '' TERM; touch $0; exec sleep 600");
    let system = System::builder()
        .guest("g", Guest::builder(NODE).cmdline("say:ok").expect("ok"))
        .process("deaf", Process::new(["sh", "-c", marker, &ready]))
        .process(
            "waiter",
            Process::new(["sh", "-c", "until test -e $0; do sleep 0.01; done", &ready])
                .expect_status(0),
        );
    let system = system.start().unwrap();
    assert_eq!(system.guest("g").unwrap().wait(), Outcome::Stopped);
    assert!(system.stop().passed());
}

#[test]
fn a_line_that_a_process_wrote_before_the_pass_always_counts() {
    let sender = format!("echo error; exec {TANDEM} peer {{link.l}} send 0");
    let tables = node("g", "await:1", "expect = 'word'")
        + "[link.l]\nguests = ['g']\n"
        + &shell("p", &sender, "fail_on = 'error'");
    Project::new(&tables).run(&[]).assert_ended(122, "unexpected");
}

#[test]
fn a_process_that_cannot_start_fails_a_run_whose_guest_passes_at_once() {
    let idle: String = (0..16).map(|index| node(&format!("idle{index}"), "", "")).collect();
    let tables = node("g", "say:ok", "expect = 'ok'") + &idle + "[process.p]\ncommand = ['/none']";
    let finished = Project::new(&tables).run(&[]);
    assert_eq!(finished.assert_ended(125, "failed").result["failed_member"], "p");
}

#[test]
fn a_guest_that_cannot_start_is_the_failed_member() {
    let tables = node("good", "", "") + &node("bad", "", "mbox_peer = '/none/socket'");
    let finished = Project::new(&tables).run(&[]);
    assert_eq!(finished.assert_ended(125, "failed").result["failed_member"], "bad");
}

#[test]
fn a_guests_own_timeout_ends_with_its_pass_and_the_systems_is_never_expected() {
    let passer = node("g", "say:ok echo:1", "expect = 'ok'\ntimeout = 2");
    let late = format!("sleep 2.5; exec {TANDEM} peer {{link.l}} send 0 --reply");
    let tables = passer + "[link.l]\nguests = ['g']\n" + &shell("p", &late, "expect_status = 0");
    Project::new(&tables).run(&[]).assert_ended(0, "expected");

    let tables = node("g", "", "expect_status = 124") + &node("other", "", "");
    Project::new(&tables).run(&["--timeout", "0.1"]).assert_ended(124, "timeout");
}

#[test]
fn with_none_judged_every_guest_must_end_and_a_reset_gives_0() {
    let (off, reset, idle) =
        (node("a", "off", ""), node("b", "reset", ""), shell("idle", "sleep 1000", ""));
    Project::new(&[&*off, &reset, &idle].concat()).run(&[]).assert_status(0);
    let stuck =
        Project::new(&format!("timeout = '1h'\n{}", node("c", "", ""))).run(&["--timeout", "0.2"]);
    assert_has(&stuck.assert_status(124).stderr, "while waiting for guest c\n");
}

#[test]
fn the_deadline_holds_when_only_a_process_is_left_and_names_it() {
    let tables =
        [node("a", "say:ok off", "expect = 'ok'"), shell("slow", "sleep 1000", "expect = 'done'")];
    let finished = Project::new(&format!("timeout = 1\n{}", tables.concat())).run(&[]);
    finished.assert_ended(124, "timeout");
    assert_has(&finished.stderr, "process slow (no line matched \"done\")");
}

#[test]
fn no_process_or_socket_outlives_the_run_however_that_ends() {
    // One ignores SIGTERM, one is a child in the background, and one has left for a session of its own.
    let stubborn = "trap '' TERM; sleep 1000 & setsid sh -c 'sleep 1000 &'; test -S {link.bus} && echo up; wait";
    let tables = [
        node("a", "", ""),
        "[link.bus]\nkind = 'ivshmem'\nguests = ['a']\n".into(),
        shell("p", stubborn, ""),
    ];
    let project = Project::new(&tables.concat());
    for (signal, status) in [(Signal::SIGINT, Some(130)), (Signal::SIGKILL, None)] {
        let mut run = project.start(&[]);
        run.stdout.until("[p] up\n");
        assert!(project.processes().len() >= 5 && project.temporary.names().len() == 1);
        run.signal(signal);
        assert_eq!(run.finish().status, status);
        let is_clean = || project.processes().is_empty() && project.temporary.names().is_empty();
        if status.is_some() {
            assert!(is_clean())
        } else {
            eventually("the helper has cleaned up", is_clean)
        }
    }
}

#[test]
fn the_vmm_is_confined_across_restarts_and_a_process_is_not() {
    let count = "grep Seccomp_filters /proc/self/status; sleep 1000";
    let project = Project::new(&[node("a", "say:up", ""), shell("p", count, "")].concat());
    let mut run = project.start(&["--control", "ctl"]);
    let filters = |status: &str| -> u32 {
        status
            .split("Seccomp_filters:")
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let ours = filters(&std::fs::read_to_string("/proc/self/status").unwrap());
    run.stdout.until(&format!("[p] Seccomp_filters:\t{ours}\n"));
    for _ in 0..20 {
        tandem(&["ctl", &project.folder.path("ctl"), "restart"]).assert_status(0);
        let on = |thread| filters(&run.thread_file(thread, "status").unwrap()) - ours;
        assert_eq!(
            ["tandem", "tandem-guest", "tandem-vcpu0", "tandem-events"].map(on),
            [1, 1, 2, 2]
        );
    }
    run.signal(Signal::SIGTERM);
    run.finish().assert_ended(143, "signal");
}

#[test]
fn a_process_takes_the_other_end_of_a_mailbox() {
    let peer =
        format!("[process.peer]\ncommand = [{TANDEM:?}, 'peer', '{{link.control}}', 'echo']\n");
    let tables = [
        node("a", "send:1 await:1", "expect = 'word 1'"),
        "[link.control]\nguests = 'a'\n".into(),
        peer,
    ];
    Project::new(&tables.concat()).run(&[]).assert_ended(0, "expected");
}

#[test]
fn ivshmem_ids_follow_the_links_order_in_a_system_and_in_a_pair() {
    let guest = |name| format!("[guest.{name}]\nkernel = {EXCHANGE:?}\nexpect = '1000 good'\n");
    let link = "[link.bus]\nkind = 'IVSHMEM'\nguests = ['y', 'x']\nvectors = 2\nshm = '1M'\n";
    let finished = Project::new(&[&guest("x"), &guest("y"), link].concat()).run(&[]);
    assert_has(&finished.assert_status(0).text(), "[x] joined as 1\n");
    assert_eq!(finished.result["guests"]["y"]["ivshmem"][0]["shm_bytes"], 1 << 20);

    let options = "pair --ivshmem --vectors 2 --a-mode simple --expect good --kernel";
    let pair = tandem_with_result(&Vec::from_iter(options.split(' ').chain([EXCHANGE])));
    assert_has(&pair.assert_status(0).text(), "[b] joined as 1\n");
    assert_eq!(
        ["a", "b"].map(|name| &pair.result["guests"][name]["ivshmem"][0]["mode"]),
        ["simple", "both"]
    );
}

#[test]
fn every_option_for_one_guest_of_a_pair_has_help() {
    let help = tandem(&["pair", "-h"]).text();
    let help = Vec::from_iter(help.split_whitespace()).join(" ");
    for side in ["a", "b"] {
        assert_has(&help, &format!("--{side}-kernel <FILE> The kernel:"));
        assert_has(&help, &format!("--{side}-on-reset <end|restart> What a reset does"));
    }
}

#[test]
fn the_control_socket_reaches_each_guest_by_its_name() {
    let tables = [
        node("a", "say:up await:1", ""),
        node("b", "say:up", ""),
        "[link.l]\nguests = ['a', 'b']".into(),
    ];
    let project = Project::new(&tables.concat());
    let mut run = project.start(&["--control", "ctl"]);
    (0..2).for_each(|_| _ = run.stdout.until("] up\n"));
    let socket = project.folder.path("ctl");
    let ctl =
        |words: &str| tandem(&Vec::from_iter(["ctl", &socket].into_iter().chain(words.split(' '))));
    let answer =
        |words| serde_json::from_slice::<Value>(&ctl(words).assert_status(0).stdout).unwrap();

    assert_eq!(answer("--guest a pause")["state"], "paused");
    assert_eq!(
        answer("status")["guests"]["a"],
        json!({ "state": "paused", "peers_attached": [true] })
    );
    assert_eq!(answer("resume")["state"], "running");
    answer("restart --guest b");
    run.stdout.until("[b] up\n");
    assert_eq!(["a", "b"].map(|name| answer("counters")["guests"][name]["boots"].clone()), [1, 2]);
    answer("inject 0 --guest a");
    run.stdout.until("[a] word 1\n");
    assert_has(&ctl("restart").assert_status(125).stderr, "--guest: a, b");
    assert_has(&ctl("status --guest c").assert_status(125).stderr, "no guest \"c\"");
    answer("stop");
    run.finish().assert_ended(143, "stopped");
}

#[test]
fn a_word_goes_round_a_ring_of_32_guests() {
    let finished = Project::new(&ring(32, 3)).run(&[]);
    assert_has(&finished.assert_status(0).text(), "[n0] word 96\n");
    assert_eq!(finished.result["guests"].as_object().unwrap().len(), 32);
}

#[test]
fn the_library_builds_a_system_or_reads_one_and_gives_its_verdict() {
    let node = |script| Guest::builder(NODE).memory_bytes(4 << 20).cmdline(script);
    let system = System::builder()
        .guest("asker", node("await:1 say:done").expect("done").sandbox(true))
        .guest("mcu", node("boots:0 await:1"))
        .link("control", SystemLink::mailbox(["asker", "mcu"]))
        .process("tool", Process::new(["sh", "-c", "echo hello; exec sleep 1000"]).expect("hello"))
        .timeout(PATIENCE)
        .start()
        .unwrap();
    let mcu = system.guest("mcu").unwrap();
    mcu.wait_for("boot 1", PATIENCE).unwrap();
    mcu.restart().unwrap();
    mcu.wait_for("boot 2", PATIENCE).unwrap();
    system.guest("asker").unwrap().inject(0, tandem::Event::Data(0)).unwrap();
    let verdict = system.wait();
    assert!(verdict.passed() && system.stop().passed(), "{verdict}");
    assert_eq!(verdict.member("tool").unwrap().stdout, "hello\n");
    assert_eq!(
        (&verdict.members[1].outcome, verdict.members[1].stats.boots),
        (&Outcome::Served, 2)
    );

    let project = Project::new(&crate::support::node::node("only", "say:hm crash", ""));
    let verdict = System::from_file(project.folder.path("tandem.toml")).unwrap().run().unwrap();
    assert_eq!((verdict.failed_member.as_deref(), verdict.exit_status()), (Some("only"), 123));
    assert_eq!(verdict.members[0].console, "hm\n");

    let idle = System::builder().guest("idle", node("")).timeout(Duration::MAX).start().unwrap();
    assert_eq!(idle.stop().outcome, Outcome::Stopped);
    assert_eq!(node("").expect("lost").start().unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn an_error_keeps_its_cause() {
    let error = System::builder().guest("mcu", Guest::builder("/missing")).start().unwrap_err();
    assert!(error.to_string().starts_with("guest mcu: cannot load the kernel /missing"), "{error}");
    let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(
        (error.kind(), cause.unwrap().kind()),
        (ErrorKind::Image, std::io::ErrorKind::NotFound)
    );
}

//! Linux in a whole system, and across restarts.

use std::os::unix::fs::symlink;

use tandem::{ErrorKind, Guest, OnReset, Pair};

use crate::kernel::built;
use crate::support::exec::run;
use crate::support::node::NODE;
use crate::support::process::tandem;
use crate::support::system::Project;
use crate::support::{EXCHANGE, PATIENCE, Scratch, assert_has, prepared};

/// The example of the manual, with `right` changed to `wrong`, among the files that it names.
fn example(right: &str, wrong: &str) -> Project {
    let manual = include_str!("../../docs/system.md");
    let text = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_has(text, right);
    let project = Project::new("");
    project.folder.file("tandem.toml", text.replacen(right, wrong, 1));
    for (name, file) in [
        ("bzImage", &*built("bzImage")),
        ("node.elf", NODE),
        ("exchange.elf", EXCHANGE),
        ("exchange-arm.elf", &prepared("ARM_EXCHANGE")),
    ] {
        symlink(file, project.folder.path(name)).unwrap();
    }
    project
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_manuals_example_passes() {
    let finished = example("", "").run(&[]);
    let manual = include_str!("../../docs/system.md");
    let shown = manual.split("$ tandem run").nth(1).unwrap().split("```").next().unwrap();
    let sorted = |lines: &mut dyn Iterator<Item = &str>| {
        std::collections::BTreeSet::from_iter(lines.map(String::from))
    };
    assert_eq!(
        sorted(&mut finished.assert_status(0).text().lines()),
        sorted(&mut shown.lines().skip(1))
    );
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn breaking_each_member_of_the_example_fails_it_by_that_name() {
    for (right, wrong, status, member) in [
        ("&& echo the mcu answers", "&& exit 9", 9, "guest host"),
        ("say:ready echo:1", "say:ready crash", 123, "guest mcu"),
        (
            "kernel = \"exchange.elf\"",
            "kernel = \"node.elf\"\ncmdline = \"off\"",
            122,
            "guest sensor",
        ),
        ("\"exchange-arm.elf\"", "\"missing.elf\"", 122, "process arm"),
    ] {
        let finished = example(right, wrong).run(&[]);
        assert_has(&finished.assert_status(status).stderr, &format!("tandem: {member}: "));
        assert!(member.ends_with(finished.result["failed_member"].as_str().unwrap()));
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn linux_reboots_in_place_and_both_drivers_find_their_peer_again() {
    let linux = Guest::builder(built("bzImage"))
        .cmdline("quiet mbox_pp.iterations=50 mbox_pp.timeout_ms=100000");
    let pair = Pair::builder(linux.clone().on_reset(OnReset::Restart), linux).start().unwrap();
    pair.wait_ready(2 * PATIENCE).unwrap();
    let exchange = "echo run > /proc/mbox_pp/control";
    run(&pair.a, &format!("{exchange} && touch /old"));

    let error = pair.a.run("reboot -f", PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Ended);
    assert_has(&error.to_string(), "the guest restarted");
    run(&pair.a, &format!("test ! -e /old && {exchange}"));
    run(
        &pair.b,
        &format!("{exchange} && dmesg | grep -A9 'the peer left' | grep 'a peer attached'"),
    );
    assert_eq!((pair.a.stats().boots, pair.b.stats().mailboxes[0].peer_attachments), (2, 2));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_command_runs_again_after_a_reboot_and_its_lines_are_judged() {
    let scratch = Scratch::new();
    let script = "echo boot >> boots; test $(wc -l < boots) = 2 || reboot -f; echo second; exit 5";
    let options = "--cmdline quiet --on-reset restart --expect ^second$ --expect-status 5 --share";
    let more = [&*scratch.path(""), "--kernel", &built("bzImage"), "--exec", script];
    let finished = tandem(&Vec::from_iter(options.split(' ').chain(more)));
    assert_eq!(finished.assert_status(0).text(), "second\n");
}

//! The system file as people type it, and as they mistype it.

use crate::support::node::{NODE, node};
use crate::support::process::{tandem, tandem_with_result};
use crate::support::system::Project;
use crate::support::{Scratch, assert_has, junit_cases};

const CLEAN: &str = r#"version = 1
timeout = "2m"

[guest.asker]
kernel = "node.elf"
memory = "8M"
cmdline = ["send:1", "await:1"]
expect = "word 1"

[guest.echo]
kernel = "node.elf"
cmdline = "echo:1"
on_reset = "restart"
prefault = "off"

[link.control]
kind = "mailbox"
guests = ["asker", "echo"]
mode = "receive"
shm = "64K"

[process.tool]
command = ["test", "-f", "node.elf"]
expect_status = 0
"#;

/// A folder with the firmware, and the path of `text` as a file in it.
fn saved(text: impl AsRef<[u8]>) -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.file("node.elf", std::fs::read(NODE).unwrap());
    let path = scratch.file("system.toml", text);
    (scratch, path)
}

#[test]
fn other_letter_case_line_ends_and_spacing_give_the_same_run() {
    let in_capitals =
        ["2m", "restart", "off", "mailbox", "receive"].iter().fold(CLEAN.to_owned(), |text, it| {
            text.replace(&format!("\"{it}\""), &format!("\" {} \"", it.to_uppercase()))
        });
    for text in [
        CLEAN.to_owned(),
        in_capitals.replace("8M", "8 mib").replace("64K", "64kb"),
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{}", CLEAN.trim_end()),
        CLEAN.replace(" = ", "=").replace('"', "'"),
        CLEAN.replace(" = ", "\t=  ").replace('\n', "  # why\n\t").replace("[guest.", "[ guest . "),
        CLEAN
            .replace("\"8M\"", "8")
            .replace("\"2m\"", "120")
            .replace("\"64K\"", "65_536")
            .replace("\"off\"", "false"),
    ] {
        // The working folder is another, so the paths count from the file.
        let (_scratch, path) = saved(&text);
        let finished = tandem_with_result(&["run", &path]);
        assert_eq!(finished.assert_status(0).text(), "[asker] word 1\n", "{text}");
        let mailbox = &finished.result["guests"]["echo"]["mailboxes"][0];
        assert_eq!((&mailbox["mode"], &mailbox["shm_bytes"]), (&"receive".into(), &65536.into()));
    }
}

#[test]
fn a_mistake_gets_its_file_line_key_and_the_nearest_name() {
    for (right, wrong, place, said) in [
        ("version = 1", "", "1: version", "`version = 1`"),
        ("version = 1", "version = 2", "1: version", "version 1, not 2"),
        ("version", "Version", "1: Version", "did you mean \"version\"?"),
        ("timeout", "time_out", "2: time_out", "did you mean \"timeout\"?"),
        ("timeout", "junit", "2: junit", "tandem run --junit"),
        ("\"2m\"", "\"soon\"", "2: timeout", "not a time"),
        ("\"2m\"", "2m", "2", "timeout = 2m"),
        ("[guest.echo]", "[guests.echo]", "10: guests", "did you mean \"guest\"?"),
        ("[guest.echo]", "[guest.asker]", "10", "duplicate"),
        ("[guest.echo]", "[guest.Asker]", "10: guest.Asker", "taken"),
        ("[guest.echo]", "[guest.'../\tx']", "10: guest.../\\tx", "letters, digits"),
        ("[process.tool]", "[process]", "23: process.command", "[process.NAME]"),
        ("[process.tool]", "[[process]]", "22: process", "[process.NAME]"),
        ("[process.tool]", "[process.echo]", "22: process.echo", "taken"),
        ("memory", "MEMORY", "6: guest.asker.MEMORY", "did you mean \"memory\"?"),
        ("\"8M\"", "\"8Q\"", "6: guest.asker.memory", "not a size"),
        ("\"8M\"", "1", "6: guest.asker.memory", "not 1 MiB"),
        ("\"8M\"", "[8]", "6: guest.asker.memory", "a single value"),
        ("word 1", "word (", "8: guest.asker.expect", "not a regular expression"),
        ("on_reset", "on-reset", "13: guest.echo.on-reset", "did you mean \"on_reset\"?"),
        ("prefault", "prefualt", "14: guest.echo.prefualt", "did you mean \"prefault\"?"),
        ("\"restart\"", "\"again\"", "13: guest.echo.on_reset", "end or restart"),
        ("prefault = \"off\"", "env = 'A B=c'", "14: guest.echo.env", "no variable's name"),
        ("prefault = \"off\"", "stdin = true", "14: guest.echo.stdin", "has no `exec`"),
        ("prefault = \"off\"", "rootfs = '/'", "14: guest.echo.rootfs", "not Linux"),
        ("\"node.elf\"\nmemory", "\"nod.elf\"\nmemory", "5: guest.asker.kernel", "No such file"),
        ("prefault = \"off\"", "initrd = 'lost'", "14: guest.echo.initrd", "No such file"),
        ("prefault = \"off\"", "share = 'lost'", "14: guest.echo.share", "No such file"),
        ("prefault = \"off\"", "share = ''", "14: guest.echo.share", "is not DIR"),
        ("prefault = \"off\"", "exec = 'true'", "14: guest.echo.exec", "not Linux"),
        ("\"-f\"", "3.10", "23: process.tool.command", "in quotes"),
        ("\"mailbox\"", "\"shmem\"", "17: link.control.kind", "mailbox or ivshmem"),
        ("\"echo\"]", "\"ecko\"]", "18: link.control.guests", "did you mean \"echo\"?"),
        ("\"echo\"]", "\"asker\"]", "18: link.control.guests", "twice"),
        ("\"echo\"]", "\"tool\"]", "18: link.control.guests", "{link.control}"),
        (", \"echo\"]", "]", "18: link.control.guests", "two ends, not 1"),
        ("\"64K\"", "\"65K\"", "20: link.control.shm", "power of two"),
        ("shm = \"64K\"", "vectors = 2", "20: link.control.vectors", "ivshmem"),
        ("\"-f\"", "\"{link.contrl}\"", "23: process.tool.command", "did you mean \"control\"?"),
        ("\"-f\"", "\"{ Link.control }\"", "18: link.control.guests", "two ends, not 3"),
        ("[\"test\", \"-f\", \"node.elf\"]", "[]", "23: process.tool.command", "needs a command"),
        ("= 0", "= -1", "24: process.tool.expect_status", "0 to 255"),
    ] {
        for line_end in ["\n", "\r\n"] {
            let (_scratch, path) = saved(CLEAN.replacen(right, wrong, 1).replace('\n', line_end));
            tandem(&["run", &path, "--check-file"])
                .assert_refused(&[&format!("{path}:{place}: "), said]);
        }
    }
    let utf_16 = Vec::from_iter("\u{feff}version = 1".encode_utf16().flat_map(u16::to_le_bytes));
    tandem(&["run", &saved(utf_16).1]).assert_refused(&["save it as UTF-8"]);
    tandem(&["run", "/missing.toml"]).assert_refused(&["/missing.toml", "No such file"]);
}

#[test]
fn checking_runs_and_writes_nothing_and_a_bad_file_leaves_no_green_report() {
    let project =
        Project::new(&format!("{}[process.p]\ncommand = ['touch', 'ran']", node("a", "off", "")));
    assert_eq!(
        project.run(&["--check-file", "--junit", "report"]).assert_status(0).text(),
        "tandem.toml: ok\n"
    );
    assert_eq!(project.folder.names(), ["tandem.toml"]);
    project.run(&["--junit", "tandem.toml"]).assert_refused(&["it is the system file"]);

    project.folder.file("tandem.toml", "version = 1");
    project.run(&["--junit", "report"]).assert_ended(125, "failed");
    assert_eq!(junit_cases(&project.folder.path("report")), [["error", "", ""]]);

    project.folder.file("tandem.toml", "version = 1\n[guest.a]\nkernel = 'mine'\nmisspelt = 1");
    let kernel = project.folder.file("mine", "\x7fELF");
    project.run(&["--junit", "mine"]).assert_refused(&["misspelt"]);
    assert_eq!(std::fs::read(kernel).unwrap(), b"\x7fELF");
}

#[test]
fn guests_that_name_two_sizes_for_one_mailbox_are_a_mistake() {
    let guests = node("a", "", "shm = '4K'") + &node("b", "", "shm = '8K'");
    let project = Project::new(&(guests + "[link.l]\nguests = ['a', 'b']"));
    project.run(&["--check-file"]).assert_refused(&["link.l.shm: ", "two sizes"]);
}

#[test]
fn multiboot_modules_are_found_in_a_folder_with_a_space_and_a_comma() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("a b,c")).unwrap();
    scratch.file("a b,c/one", "1");
    scratch.file("a b,c/two", "2");
    let header = [0x1bad_b002u32, 1 << 16, 0xe451_4ffe, 1 << 20, 1 << 20, 0, 0, 1 << 20];
    scratch.file("a b,c/kernel", header.map(u32::to_le_bytes).as_flattened());
    let text = "version = 1\n[guest.g]\nkernel = 'kernel'\ninitrd = 'one x=1,two'";
    tandem(&["run", &scratch.file("a b,c/tandem.toml", text), "--check-file"]).assert_status(0);
}

#[test]
fn a_file_past_a_limit_is_refused_before_anything_starts() {
    let many = |count, table: &str| {
        String::from_iter((0..count).map(|it: u32| table.replace('#', &it.to_string())))
    };
    let two = [node("a", "", ""), node("b", "", "")].concat();
    for (tables, said) in [
        (
            many(257, "[guest.g#]\nkernel = '/missing'\n"),
            "guest.g256: a system has at most 256 guests",
        ),
        (two.clone() + &many(1025, "[link.l#]\n"), "at most 1024 links"),
        (two.clone() + &many(65, "[process.p#]\ncommand = 'true'\n"), "at most 64 processes"),
        (
            two.clone() + &many(17, "[link.l#]\nguests = ['a', 'b']\n"),
            "guest.a: a guest has at most 16 links",
        ),
        (node(&"n".repeat(65), "", ""), "1 to 64 letters"),
        ("#".repeat(1 << 20), "larger than 1 MiB"),
        (format!("x = {}", "[".repeat(100_000)), "tandem.toml:2"),
    ] {
        assert_has(&Project::new(&tables).run(&[]).assert_status(125).stderr, said);
    }
    tandem(&["run", "/dev/zero"]).assert_refused(&["larger than 1 MiB"]);
}

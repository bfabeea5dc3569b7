//! What all commands have in common: their help, and their end when nobody reads their output.

use std::io::Write;

use crate::support::node::{NODE, node};
use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::puppet::Puppet;
use crate::support::{Scratch, assert_has, eventually};

#[test]
fn help_man_pages_and_completions_name_the_options() {
    let outputs: [(&[&str], &str); 6] = [
        (&["--help"], "Examples:"),
        (&["pair", "--help"], "--b-exec"),
        (&["man"], ".TH tandem 1"),
        (&["man", "pair"], "junit"),
        (&["completions", "bash"], "--mbox-peer"),
        (&["completions", "zsh"], "--a-kernel"),
    ];
    for (arguments, part) in outputs {
        assert_has(&tandem(arguments).assert_status(0).text(), part);
    }
}

#[test]
fn every_command_ends_with_141_when_its_reader_has_left() {
    let scratch = Scratch::new();
    let control = scratch.path("ctl");
    let _guest = Puppet::start(&["--control", &control]);
    let system = scratch.file("system.toml", format!("version = 1\n{}", node("a", "off", "")));
    let commands: [&[&str]; 8] = [
        &["--help"],
        &["doctor"],
        &["man"],
        &["completions", "bash"],
        &["ctl", &control, "status"],
        &["run", &system, "--check-file"],
        &["pingpong", "--mode", "both", "--iterations", "1"],
        &["--kernel", NODE, "--cmdline", "off", "--result", "-"],
    ];
    for arguments in commands {
        let (_, mut writer) = std::io::pipe().unwrap();
        // Another test's child holds the reading end between its fork and its exec.
        eventually("the pipe has no reader", || writer.write(b" ").is_err());
        let finished = Process::spawn(command(TANDEM, arguments).stdout(writer)).finish();
        assert_eq!((finished.status, &*finished.stderr), (Some(141), ""), "{arguments:?}");
    }
}

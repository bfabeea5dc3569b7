//! System files for the tests.

use std::process::Stdio;

use super::Scratch;
use super::process::{Finished, Process, TANDEM, command};

/// Firmware that carries out its command line; tests/guest/node.c lists the words.
pub const NODE: &str = concat!(env!("OUT_DIR"), "/node.elf");

/// The table of a node that carries out `script`. `more` holds further keys.
pub fn node(name: &str, script: &str, more: &str) -> String {
    format!("[guest.{name}]\nkernel = {NODE:?}\nmemory = 4\ncmdline = {script:?}\n{more}\n")
}

/// A folder with a system file, and a temporary folder of its own for the run's sockets.
pub struct Project {
    pub folder: Scratch,
    pub temporary: Scratch,
}

impl Project {
    /// The version is put before `tables`.
    pub fn new(tables: &str) -> Self {
        let project = Self { folder: Scratch::new(), temporary: Scratch::new() };
        project.folder.file("tandem.toml", format!("version = 1\n{tables}"));
        project
    }

    /// Starts `tandem run` in the folder, with a result file.
    pub fn start(&self, arguments: &[&str]) -> Process {
        let scratch = Scratch::new();
        let mut command = command(TANDEM, &["run", "--result", &scratch.path("result")]);
        command.args(arguments).stdin(Stdio::null());
        command.current_dir(self.folder.path("")).env("TMPDIR", self.temporary.path(""));
        Process::spawn_in(&mut command, scratch)
    }

    /// Runs it to its end, and checks that it has left nothing behind.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Finished {
        let finished = self.start(arguments).finish();
        assert_eq!(
            (self.processes(), self.temporary.names()),
            (vec![], vec![]),
            "{}",
            finished.stderr
        );
        finished
    }

    /// The command lines of the live processes that the run has started, known by their TMPDIR.
    pub fn processes(&self) -> Vec<String> {
        let mark = format!("TMPDIR={}\0", self.temporary.path(""));
        let read =
            |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        let all = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        all.filter(|it| read(it.join("environ")).contains(&mark))
            .map(|it| read(it.join("cmdline")))
            .collect()
    }
}

/// `count` nodes in a ring of mailboxes. A word goes round `laps` times, and grows by one at each.
pub fn ring(count: usize, laps: usize) -> String {
    let mut text = String::new();
    for index in 0..count {
        // The links take their slots in the file's order, so the first node has them the other way round.
        let lap = if index == 0 { "send:1 await:2 " } else { "await:1 send:2 " };
        let last_word = if index == 0 { count * laps } else { count * (laps - 1) + index };
        text += &node(
            &format!("n{index}"),
            &lap.repeat(laps),
            &format!("expect = '^word {last_word}$'"),
        );
        text += &format!("[link.l{index}]\nguests = ['n{index}', 'n{}']\n", (index + 1) % count);
    }
    text
}

//! System files for the tests.

use std::process::Stdio;

use super::Scratch;
use super::process::{Finished, Process, TANDEM, command, marked_processes};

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

    /// The command that `failed` has printed, without its result file, whose folder is gone.
    pub fn replay(failed: &Finished) -> String {
        let replay = failed.result["replay"].as_str().unwrap();
        assert!(failed.stderr.ends_with(&format!("tandem: to repeat it: {replay}\n")));
        let (start, rest) = replay.split_once(" --result ").unwrap();
        format!("{start} {}", rest.split_once(' ').unwrap().1)
    }

    /// Runs a command that [`Self::replay`] has given, as a user would.
    pub fn run_again(&self, replay: &str) -> Finished {
        let mut shell = command("sh", &["-c", replay]);
        Process::spawn(shell.current_dir(self.folder.path("")).stdin(Stdio::null())).finish()
    }

    /// The names of the live processes that the run has started, known by their TMPDIR.
    pub fn processes(&self) -> Vec<String> {
        marked_processes(&format!("TMPDIR={}\0", self.temporary.path("")))
    }
}

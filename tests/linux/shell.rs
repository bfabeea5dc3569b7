//! A shell on a guest's console.

use crate::kernel::kernel_options;
use crate::support::process::{Finished, Process};

pub struct Shell(pub Process);

impl Shell {
    pub fn boot(kernel: &str, arguments: &[&str]) -> Self {
        let mut process = Process::guest(kernel, &[&["--cmdline", "quiet"], arguments].concat());
        // Typed before the kernel has started. The inner shell neither prompts nor edits lines.
        process.send("stty -echo; echo RE''ADY; exec sh /dev/tty\n");
        Self(process)
    }

    /// Boots the kernel under test.
    pub fn boot_linux(arguments: &[&str]) -> Self {
        let options = kernel_options();
        Self::boot(options[1], &[&options[2..], arguments].concat())
    }

    pub fn ready(mut self) -> Self {
        self.0.stdout.until("READY");
        self
    }

    pub fn start(kernel: &str, arguments: &[&str]) -> Self {
        Self::boot(kernel, arguments).ready()
    }

    pub fn begin(&mut self, command: &str) {
        self.0.send(format!("{{ {command}\n}} 2>&1; echo \"<status $?>\"\n"));
    }

    /// The output and the status of the command that was begun.
    #[track_caller]
    pub fn end(&mut self) -> (String, u8) {
        let output = self.0.stdout.until("<status ");
        (output.trim().into(), self.0.stdout.until(">").parse().unwrap())
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        self.begin(command);
        let (output, status) = self.end();
        assert_eq!(status, 0, "{command}: {output}");
        output
    }

    #[track_caller]
    pub fn last(mut self, command: &str) -> Finished {
        self.0.send(format!("{command}\n"));
        self.0.finish()
    }
}

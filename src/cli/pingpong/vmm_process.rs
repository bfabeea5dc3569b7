//! Starts and supervises one of the two VMM processes of `tandem pingpong`.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::SyncSender;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;

use crate::status::CommandResult;
use crate::stdio;

/// A longer console line is split into pieces of this size.
const LONGEST_LINE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ping,
    Echo,
}

impl Role {
    pub fn name(self) -> &'static str {
        if self == Self::Ping { "ping" } else { "echo" }
    }
}

pub enum Message {
    Line(Role, String),
    Ended(Role),
    Signal(Signal),
}

/// What we use of a `--result` file.
#[derive(Deserialize)]
pub struct Report {
    pub exit_status: u8,
    pub message: String,
    pub mmio_exits: u64,
    pub event_loop_wakeups: u64,
    /// The process's standard error, which does not come from the result file.
    #[serde(skip)]
    pub stderr_text: String,
}

pub struct VmmProcess {
    pub role: Role,
    child: Child,
    result: PathBuf,
}

impl VmmProcess {
    /// Runs `command`, which is `tandem` with its options, and reports its console line by line.
    pub fn start(
        mut command: Command,
        role: Role,
        folder: &Path,
        messages: SyncSender<Message>,
    ) -> io::Result<Self> {
        let result = folder.join(role.name()).with_extension("json");
        command
            .arg("--result")
            .arg(&result)
            .args(["--cmdline", &format!("pingpong={}", role.name())]);
        let stderr_text = std::fs::File::create(result.with_extension("log"))?;
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(stderr_text).process_group(0);
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        let mut vmm = Self { role, child: command.spawn()?, result };
        let mut console = BufReader::new(vmm.child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        stdio::spawn(role.name(), move || {
            let mut line = Vec::new();
            while let Ok(1..) = console.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
                let _ = messages
                    .send(Message::Line(role, String::from_utf8_lossy(&line).trim_end().into()));
                line.clear();
            }
            let _ = messages.send(Message::Ended(role));
        })?;
        Ok(vmm)
    }

    /// Asks the process to end.
    pub fn stop(&self) {
        // The PID cannot have been reused, because the child has not been waited for yet.
        let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM);
    }

    /// Waits for the process and reads its result.
    pub fn finish(mut self) -> CommandResult<Report> {
        let status = self.child.wait()?;
        let report =
            std::fs::read(&self.result).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let report: Report =
            report.ok_or_else(|| format!("a VMM process ended without a result ({status})"))?;
        Ok(Report {
            stderr_text: std::fs::read_to_string(self.result.with_extension("log"))?,
            ..report
        })
    }
}

impl Drop for VmmProcess {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

//! A child process whose every wait has a deadline.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{PATIENCE, Scratch, assert_has, eventually};

pub const TANDEM: &str = env!("CARGO_BIN_EXE_tandem");

#[derive(Default)]
struct Collected {
    bytes: Vec<u8>,
    is_closed: bool,
}

/// All that comes from a stream, and a place in it.
pub struct Output {
    shared: Arc<(Mutex<Collected>, Condvar)>,
    place: usize,
}

impl Output {
    pub fn collect(mut stream: impl Read + Send + 'static) -> Self {
        let shared = Arc::<(Mutex<Collected>, Condvar)>::default();
        let collector = shared.clone();
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(count @ 1..) = stream.read(&mut chunk) {
                collector.0.lock().unwrap().bytes.extend(&chunk[..count]);
                collector.1.notify_all();
            }
            collector.0.lock().unwrap().is_closed = true;
            collector.1.notify_all();
        });
        Self { shared, place: 0 }
    }

    /// Waits until `length` can say how many of the unread bytes to take.
    #[track_caller]
    fn take(&mut self, what: &str, length: impl Fn(&[u8], bool) -> Option<usize>) -> Vec<u8> {
        let length = |it: &Collected| length(&it.bytes[self.place..], it.is_closed);
        let pending = |it: &mut Collected| !it.is_closed && length(it).is_none();
        let (collected, changed) = &*self.shared;
        let (it, _) =
            changed.wait_timeout_while(collected.lock().unwrap(), PATIENCE, pending).unwrap();
        let Some(length) = length(&it) else {
            let tail = String::from_utf8_lossy(&it.bytes[it.bytes.len().saturating_sub(3000)..])
                .into_owned();
            let why = if it.is_closed { "the output ended" } else { "time ran out" };
            drop(it);
            panic!("{why} before {what}:\n{tail}");
        };
        self.place += length;
        it.bytes[self.place - length..self.place].to_vec()
    }

    /// Returns the text before `text`, and moves past it.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        String::from_utf8_lossy(&self.until_bytes(text.as_bytes())).replace('\r', "")
    }

    /// Returns the bytes before `end`, and moves past it.
    #[track_caller]
    pub fn until_bytes(&mut self, end: &[u8]) -> Vec<u8> {
        let find = |unread: &[u8]| unread.windows(end.len()).position(|at| at == end);
        let what = format!("\"{}\"", end.escape_ascii());
        let mut taken = self.take(&what, |unread, _| Some(find(unread)? + end.len()));
        taken.truncate(taken.len() - end.len());
        taken
    }

    #[track_caller]
    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        self.take("an answer", |unread, _| (unread.len() >= count).then_some(count))
    }

    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        self.take("its end", |unread, is_closed| is_closed.then_some(unread.len()))
    }
}

pub struct Process {
    pub child: Child,
    pub stdout: Output,
    pub stderr: Output,
    scratch: Scratch,
}

#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal killed it.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
    /// The `--result` file, or null.
    pub result: Value,
}

impl Finished {
    #[track_caller]
    pub fn assert_status(&self, status: i32) -> &Self {
        let tail = String::from_utf8_lossy(&self.stdout[self.stdout.len().saturating_sub(3000)..]);
        assert_eq!(self.status, Some(status), "{tail}\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_ended(&self, status: i32, outcome: &str) -> &Self {
        self.assert_status(status);
        assert_eq!(self.result["outcome"], outcome, "{}", self.stderr);
        assert_eq!(self.result["exit_status"], status);
        self
    }

    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        self.assert_status(125);
        assert_eq!(self.stdout, b"");
        parts.iter().for_each(|part| assert_has(&self.stderr, part));
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

/// With all three streams piped.
pub fn command(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `tandem` to its end, with no input.
pub fn tandem(arguments: &[&str]) -> Finished {
    Process::spawn(command(TANDEM, arguments).stdin(Stdio::null())).finish()
}

/// Runs `tandem` to its end, with no input and with a result file.
pub fn tandem_with_result(arguments: &[&str]) -> Finished {
    let (scratch, mut command) = (Scratch::new(), command(TANDEM, arguments));
    command.args(["--result", &scratch.path("result")]).stdin(Stdio::null());
    Process::spawn_in(&mut command, scratch).finish()
}

/// The names of the processes whose environment mentions `mark`.
pub fn marked_processes(mark: &str) -> Vec<String> {
    let read = |path: std::path::PathBuf| {
        Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned())
    };
    let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
    let marked =
        processes.filter(|it| read(it.join("environ")).is_some_and(|it| it.contains(mark)));
    marked.filter_map(|it| read(it.join("comm"))).collect()
}

/// Compiles tests/guest/`name`.c into `scratch` for `LD_PRELOAD`, once, and returns the path.
pub fn library_to_preload(scratch: &Scratch, name: &str) -> String {
    let library = scratch.path(&format!("{name}.so"));
    let source = format!("{}/tests/guest/{name}.c", env!("CARGO_MANIFEST_DIR"));
    if !std::fs::exists(&library).unwrap() {
        let compiler = &mut command("cc", &["-shared", "-fPIC", "-o", &library, &source]);
        Process::spawn(compiler).finish().assert_status(0);
    }
    library
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_in(command, Scratch::new())
    }

    /// Starts `tandem --kernel`, with a result file.
    pub fn guest(kernel: &str, arguments: &[&str]) -> Self {
        Self::guest_with(kernel, arguments, |_| {})
    }

    pub fn guest_with(kernel: &str, arguments: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        let scratch = Scratch::new();
        let mut command =
            command(TANDEM, &["--kernel", kernel, "--result", &scratch.path("result")]);
        adjust(command.args(arguments));
        Self::spawn_in(&mut command, scratch)
    }

    /// A file `result` in `scratch` becomes [`Finished::result`].
    pub fn spawn_in(command: &mut Command, scratch: Scratch) -> Self {
        let mut child = command.spawn().unwrap();
        let nothing = || Output::collect(std::io::empty());
        let stdout = child.stdout.take().map_or_else(nothing, Output::collect);
        let stderr = child.stderr.take().map_or_else(nothing, Output::collect);
        Self { child, stdout, stderr, scratch }
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(bytes.as_ref()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    /// A file of /proc/PID.
    pub fn proc(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    /// Descriptors, threads, and KiB of memory that is no file's.
    pub fn held(&self) -> [usize; 3] {
        let count =
            |name| std::fs::read_dir(format!("/proc/{}/{name}", self.child.id())).unwrap().count();
        let status = self.proc("status");
        let memory = status.split_once("RssAnon:").and_then(|it| it.1.split_whitespace().next());
        [count("fd"), count("task"), memory.unwrap().parse().unwrap()]
    }

    /// Compares with what [`Self::held`] gave earlier.
    #[track_caller]
    pub fn assert_holds_no_more_than(&self, [descriptors, threads, memory]: [usize; 3]) {
        eventually("the descriptors and threads are no more", || {
            self.held()[0] <= descriptors && self.held()[1] <= threads
        });
        assert!(self.held()[2] <= memory + 256, "{memory} KiB became {}", self.held()[2]);
    }

    /// A file of /proc for the thread called `thread`, if there is one.
    pub fn thread_file(&self, thread: &str, name: &str) -> Option<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let read =
            |task: &std::fs::DirEntry, name| std::fs::read_to_string(task.path().join(name)).ok();
        let task = tasks
            .flatten()
            .find(|task| read(task, "comm").is_some_and(|it| it.trim() == thread))?;
        read(&task, name)
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let (stdout, stderr) = (self.stdout.rest(), self.stderr.rest());
        eventually("the process ends", || self.child.try_wait().unwrap().is_some());
        let result = std::fs::read(self.scratch.path("result")).unwrap_or_default();
        Finished {
            status: self.child.wait().unwrap().code(),
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into_owned(),
            result: serde_json::from_slice(&result).unwrap_or_default(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Tandem then says where its guests are.
        if std::thread::panicking() && matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGQUIT);
            let (collected, changed) = &*self.stderr.shared;
            let is_open = |it: &mut Collected| !it.is_closed;
            drop(collected.lock().map(|it| changed.wait_timeout_while(it, PATIENCE / 4, is_open)));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let said = self.stderr.shared.0.lock().map(|it| it.bytes.clone()).unwrap_or_default();
            eprint!("{}", String::from_utf8_lossy(&said));
        }
    }
}

//! What the end-to-end tests share. They run the real binary on real KVM.
#![allow(dead_code)] // Each test binary uses a part.

pub mod bugs;
pub mod cgroup;
pub mod control;
pub mod exec;
pub mod findings;
pub mod gdb;
pub mod mailbox;
pub mod node;
pub mod process;
pub mod puppet;
pub mod relay;
pub mod restarts;
pub mod rpmsg;
pub mod slow_server;
pub mod system;
pub mod terminal;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use tandem::{Mode, Pair, Vm};

pub const MODES: [Mode; 3] = [Mode::Simple, Mode::Receive, Mode::Both];

/// Far longer than anything takes, even in the emulated host: it only turns a hang into a failure.
pub const PATIENCE: Duration =
    Duration::from_secs(if option_env!("TANDEM_SLOW_KERNEL").is_some() { 1800 } else { 120 });

/// For a state that gives no event to wait on.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Calls `step` again and again on another thread, until `work` returns or panics.
pub fn while_repeating<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.try_recv() == Err(mpsc::TryRecvError::Empty) {
                step();
            }
        });
        let _working = working;
        work()
    })
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// A path that `scripts/test` has put into the variable TANDEM_`name`.
pub fn prepared(name: &str) -> String {
    std::env::var(format!("TANDEM_{name}"))
        .unwrap_or_else(|_| panic!("no TANDEM_{name}; run scripts/test"))
}

/// `short` in the usual run, and `long` under `scripts/soak`.
pub fn count(short: u32, long: u32) -> u32 {
    if std::env::var_os("TANDEM_SOAK").is_some() { long } else { short }
}

/// A folder for sockets and other files, gone after the test.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).into_os_string().into_string().unwrap()
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

/// The same ELF file, with its PVH note turned into one that means nothing.
pub fn without_pvh_note(elf: &str) -> Vec<u8> {
    let mut bytes = std::fs::read(elf).unwrap();
    let note = bytes.windows(8).position(|at| at == b"\x12\0\0\0Xen\0").expect("a PVH note");
    bytes[note] = 0x7f;
    bytes
}

pub const PROBE: &str = concat!(env!("OUT_DIR"), "/probe.elf");
pub const EXCHANGE: &str = concat!(env!("OUT_DIR"), "/exchange.elf");
pub const WORKLOADS: &str = concat!(env!("OUT_DIR"), "/workloads.elf");
/// The probe's untimed round trips.
pub const WARM_UP: u64 = 500;

/// Runs two probes through their exchange in this process, and checks the count.
pub fn probe_pair(modes: [Mode; 2], iterations: usize) -> Pair {
    let probe = Vm::builder(PROBE).memory_bytes(8 << 20);
    let ping = probe.clone().cmdline(format!("pingpong=ping pingpong_iterations={iterations}"));
    let pair = Pair::builder(ping, probe.cmdline("pingpong=echo"))
        .modes(modes[0], modes[1])
        .start()
        .unwrap();
    let report = pair.a.wait_for("pingpong: done", PATIENCE).unwrap();
    let samples = report.lines().filter_map(|line| line.strip_prefix("pingpong: samples "));
    assert_eq!(samples.flat_map(str::split_whitespace).count(), iterations);
    assert_eq!(pair.a.wait(), tandem::Outcome::PoweredOff);
    pair
}

/// Each test case of a JUnit report: its failure, error or skipped mark, its output, and its errors.
pub fn junit_cases(path: &str) -> Vec<[String; 3]> {
    let xml = std::fs::read_to_string(path).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let case = |case: roxmltree::Node| {
        let child = |name: &str| case.children().find(|child| child.has_tag_name(name));
        let mark = ["failure", "error", "skipped"].into_iter().find(|mark| child(mark).is_some());
        let text = |name| child(name).unwrap().text().unwrap_or_default();
        [mark.unwrap_or_default(), text("system-out"), text("system-err")].map(String::from)
    };
    document.descendants().filter(|node| node.has_tag_name("testcase")).map(case).collect()
}

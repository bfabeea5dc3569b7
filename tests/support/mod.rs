//! What the end-to-end tests share. They run the real binary on real KVM.
#![allow(dead_code)] // Each test binary uses a part.

pub mod mailbox;
pub mod process;
pub mod puppet;
pub mod terminal;

use std::time::{Duration, Instant};

use tandem::Mode;

pub const MODES: [Mode; 3] = [Mode::Simple, Mode::Receive, Mode::Both];

/// Far longer than anything takes, even in the emulated host: it only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// For a state that gives no event to wait on.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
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

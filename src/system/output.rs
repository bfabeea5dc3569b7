//! Where a member's output goes: to the user's writer, to the patterns, and into the verdict.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_findings::LineSplitter;
use tandem_spec::{GuestSpec, RemoteprocSpec};

use crate::guest::qualified_name;

/// How much of the end of each stream the verdict keeps.
pub(super) const KEPT: usize = 256 << 10;

/// One of a member's streams of output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OutputStream {
    /// A guest's first serial port, or that of a remote processor, whose name is `GUEST.REMOTE`.
    Console,
    /// The standard output of a guest's command, or of an outside process.
    Stdout,
    /// The standard error of the same.
    Stderr,
}

pub(super) type OpenOutput =
    Arc<dyn Fn(&str, OutputStream) -> Option<Box<dyn Write + Send>> + Send + Sync>;

/// A member's standard output and standard error.
pub(super) struct Outputs {
    name: String,
    open: Option<OpenOutput>,
    kept: [Mutex<VecDeque<u8>>; 2],
}

impl Outputs {
    pub(super) fn new(name: String, open: Option<OpenOutput>) -> Self {
        Self { name, open, kept: Default::default() }
    }

    /// The member's.
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Opens both streams, and forgets what an earlier run has written. `lines` is called for each.
    pub(super) fn open(&self, lines: impl Fn() -> Option<LineSplitter>) -> [Tee<'_>; 2] {
        self.kept.iter().for_each(|kept| kept.lock().clear());
        [(OutputStream::Stdout, &self.kept[0]), (OutputStream::Stderr, &self.kept[1])].map(
            |(stream, kept)| {
                let writer = self.open.as_ref().and_then(|open| open(&self.name, stream));
                Tee { kept, lines: lines(), writer }
            },
        )
    }

    /// The end of each stream.
    pub(super) fn texts(&self) -> [String; 2] {
        self.kept.each_ref().map(|it| String::from_utf8_lossy(it.lock().make_contiguous()).into())
    }
}

/// One open stream. `flush` is its end.
pub(super) struct Tee<'a> {
    kept: &'a Mutex<VecDeque<u8>>,
    pub(super) lines: Option<LineSplitter>,
    writer: Option<Box<dyn Write + Send>>,
}

impl Write for Tee<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut kept = self.kept.lock();
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT);
        kept.drain(..excess);
        drop(kept);
        if let Some(lines) = &mut self.lines {
            lines.feed(bytes);
        }
        if let Some(writer) = &mut self.writer {
            writer.write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(lines) = &mut self.lines {
            lines.flush();
            // After a restart the command writes here again, and begins a new line.
            lines.unfinished().clear();
        }
        self.writer.as_mut().map_or(Ok(()), Write::flush)
    }
}

/// The name under which the console of each remote processor of the guest called `name` is output.
pub fn remote_names(name: &str, guest: &GuestSpec) -> Vec<String> {
    RemoteprocSpec::names(&guest.remoteproc).iter().map(|it| qualified_name(name, it)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_a_restart_cuts_short_is_not_joined_to_the_next_run() {
        let (sender, seen) = std::sync::mpsc::channel();
        let outputs = Outputs::new("a".into(), None);
        let [mut stdout, _] = outputs.open(|| {
            let sender = sender.clone();
            Some(LineSplitter::new(move |line| sender.send(line.to_owned()).unwrap()))
        });
        for run in ["half", "ok\n"] {
            stdout.write_all(run.as_bytes()).unwrap();
            stdout.flush().unwrap();
        }
        assert_eq!(Vec::from_iter(seen.try_iter()), ["half", "ok"]);
    }
}

//! Mailbox events in the Chrome trace format, on the host's monotonic clock.
//!
//! The file is a whole JSON array after every write, and several processes may add to it: the
//! two ends of a link then show in one trace.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::time::{ClockId, clock_gettime};
use parking_lot::{Condvar, Mutex};
use serde_json::json;
use tandem_devices::mailbox::{Observer, Step};
use tandem_link::{Event, Side};

/// Steps that may wait for the disk. A device cannot wait, so further ones are counted and lost.
const BACKLOG: usize = 1 << 20;
const WRITE_EVERY: Duration = Duration::from_millis(50);
const EMPTY: &[u8] = b"[\n]\n";
const END: &[u8] = b"\n]\n";

enum Entry {
    Track { track: usize, name: String },
    Step { track: usize, side: Side, at: Duration, step: Step },
}

#[derive(Default)]
struct Backlog {
    entries: Vec<Entry>,
    tracks: usize,
    lost: u64,
    is_finished: bool,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    finished: Condvar,
}

/// A trace file, and the thread that writes it.
pub(super) struct TraceWriter {
    shared: Arc<Shared>,
    writer: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

impl TraceWriter {
    /// Empties the file, unless another trace is being written to it.
    pub(super) fn start(file: File) -> io::Result<Self> {
        let file = TraceFile::join(file)?;
        let shared = Arc::new(Shared::default());
        let source = shared.clone();
        let writer = std::thread::Builder::new().name("tandem-trace".into()).spawn(move || {
            loop {
                let mut backlog = source.backlog.lock();
                source.finished.wait_while_for(&mut backlog, |it| !it.is_finished, WRITE_EVERY);
                let (entries, is_last) =
                    (std::mem::take(&mut backlog.entries), backlog.is_finished);
                drop(backlog);
                entries.chunks(4096).try_for_each(|entries| file.append(entries))?;
                if is_last {
                    return Ok(());
                }
            }
        })?;
        Ok(Self { shared, writer: Mutex::new(Some(writer)) })
    }

    /// Writes what is left, and fails if the trace is not whole. Later steps are left out.
    pub(super) fn finish(&self) -> io::Result<()> {
        let Some(writer) = self.writer.lock().take() else { return Ok(()) };
        self.shared.backlog.lock().is_finished = true;
        self.shared.finished.notify_all();
        writer.join().unwrap_or_else(|_| Err(io::Error::other("the writer panicked")))?;
        match self.shared.backlog.lock().lost {
            0 => Ok(()),
            lost => {
                Err(io::Error::other(format!("{lost} events came faster than the disk took them")))
            }
        }
    }

    /// A row of its own for one end.
    pub(super) fn track(&self, name: String, side: Side) -> Observer {
        let mut backlog = self.shared.backlog.lock();
        backlog.tracks += 1;
        let (track, shared) = (backlog.tracks, self.shared.clone());
        backlog.entries.push(Entry::Track { track, name });
        Arc::new(move |step| {
            let mut backlog = shared.backlog.lock();
            // Read under the lock, so that the order in the file is the order in time.
            let at = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
            if backlog.entries.len() >= BACKLOG {
                backlog.lost += 1;
            } else if !backlog.is_finished {
                backlog.entries.push(Entry::Step { track, side, at, step });
            }
        })
    }
}

impl Drop for TraceWriter {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl std::fmt::Debug for TraceWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Trace")
    }
}

impl Entry {
    fn to_json(&self) -> serde_json::Value {
        let pid = std::process::id();
        let (track, side, at, step) = match *self {
            Self::Step { track, side, at, step } => (track, side.index(), at, step),
            Self::Track { track, ref name } => {
                let args = json!({ "name": name, "tandem_trace_version": 1 });
                return json!({ "name": "thread_name", "ph": "M", "pid": pid, "tid": track, "args": args });
            }
        };
        let about = |verb, event| {
            let (kind, channel) = match event {
                Event::Data(channel) => ("DATA", channel),
                Event::TxDone(channel) => ("TX_DONE", channel),
            };
            (
                verb,
                format!("{verb} {kind} {channel}"),
                json!({ "side": side, "event": kind, "channel": channel }),
            )
        };
        let (category, name, args) = match step {
            Step::Signal(event) => about("signal", event),
            Step::Hold(event) => about("hold", event),
            Step::Deliver(event) => about("deliver", event),
            Step::Poll(event) => about("poll", event),
            Step::Peer(true) => ("link", "peer attached".into(), json!({ "side": side })),
            Step::Peer(false) => ("link", "peer left".into(), json!({ "side": side })),
        };
        let ts = at.as_nanos() as f64 / 1000.0;
        json!({ "name": name, "cat": category, "ph": "i", "s": "t", "ts": ts, "pid": pid, "tid": track, "args": args })
    }
}

pub(super) struct TraceFile(File);

impl TraceFile {
    /// Becomes one of the writers of `file`. The first one empties it.
    pub(super) fn join(file: File) -> io::Result<Self> {
        let file = Self(file);
        file.exclusively(|| {
            // Every writer holds a read lock, so one that gets a write lock is the first.
            if file.range_lock(libc::F_WRLCK).is_ok() {
                file.0.set_len(0)?;
                file.0.write_all_at(EMPTY, 0)?;
            }
            file.range_lock(libc::F_RDLCK)
        })?;
        Ok(file)
    }

    fn range_lock(&self, kind: libc::c_int) -> io::Result<()> {
        let l_type = kind.try_into().map_err(io::Error::other)?;
        let lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        Ok(fcntl(&self.0, FcntlArg::F_OFD_SETLK(&lock)).map(drop)?)
    }

    fn exclusively(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.0.lock()?;
        work().and(self.0.unlock())
    }

    fn append(&self, entries: &[Entry]) -> io::Result<()> {
        let lines: Vec<_> = entries.iter().map(|entry| entry.to_json().to_string()).collect();
        self.exclusively(|| {
            let size = self.0.metadata()?.len();
            let separator: &[u8] = if size == EMPTY.len() as u64 { b"\n" } else { b",\n" };
            let text = [separator, lines.join(",\n").as_bytes(), END].concat();
            let start = size.saturating_sub(END.len() as u64);
            // The caller needs the write's error, whether or not the file can be mended.
            self.0.write_all_at(&text, start).inspect_err(|_| _ = self.close_array(&text, start))
        })
    }

    /// Makes the file valid again after only a part of `text` was written at `start`. The array
    /// ends after the last whole entry that leaves room for its end, so this needs no new space.
    fn close_array(&self, text: &[u8], start: u64) -> io::Result<()> {
        let room = self.0.metadata()?.len().saturating_sub(start + END.len() as u64);
        let is_boundary = |&at: &usize| at as u64 <= room && text[at..].starts_with(b",\n");
        let end = start + (0..text.len()).rfind(is_boundary).unwrap_or(0) as u64;
        self.0.set_len(end + END.len() as u64)?;
        self.0.write_all_at(END, end)
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        // Closing is not enough while another descriptor or a forked child shares the lock.
        let _ = self.range_lock(libc::F_UNLCK);
    }
}

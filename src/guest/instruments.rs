//! What watches one processor over all its boots: the trace, and the diagnostics.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tandem_devices::observer::Observers;
use tandem_devices::stream::Stream;
use tandem_findings::LineSplitter;
use tandem_link::ivshmem::Client;
use tandem_link::{End, SharedMemory};
use tandem_machine::Hooks;
use tandem_trace::{Row, RowInfo};

use super::diagnostics::Diagnostics;
use super::links::link_id;
use super::trace::Trace;
use crate::ivshmem::Ivshmem;
use crate::link::Link;

pub(super) struct Instruments {
    /// As in the output: empty for a guest by itself, and `GUEST.REMOTE` for a remote processor.
    pub(super) name: String,
    pub(super) is_held: Arc<AtomicBool>,
    pub(super) diagnostics: Arc<Diagnostics>,
    trace: Option<Trace>,
    /// One for each link, in the order of their slots. They last across boots.
    rows: Mutex<Vec<Row>>,
}

impl Instruments {
    pub(super) fn new(name: String, trace: Option<Trace>, diagnostics: Diagnostics) -> Self {
        let diagnostics = Arc::new(diagnostics);
        Self { name, is_held: Arc::default(), diagnostics, trace, rows: Mutex::default() }
    }

    /// `slot` counts the processor's links from 0. At both ends of a remote processor's link, `remote`
    /// has that processor's instruments.
    pub(super) fn watch_mailbox(
        &self,
        slot: usize,
        Link { place, mode, .. }: &Link,
        end: &End,
        remote: Option<&Self>,
    ) -> Observers {
        let side = u16::from(end.side().index() != 0);
        let row =
            self.row(slot, || format!("{place}, side {side} ({mode})"), end.memory(), side, false);
        self.diagnostics.watch_mailbox(
            place.to_string(),
            end,
            row,
            remote.map(|it| &*it.diagnostics),
        )
    }

    pub(super) fn watch_ivshmem(
        &self,
        slot: usize,
        Ivshmem { place, mode, .. }: &Ivshmem,
        client: &Client,
    ) -> Observers {
        let id = client.id();
        let row =
            self.row(slot, || format!("{place}, ID {id} ({mode})"), client.memory(), id, true);
        self.diagnostics.watch_ivshmem(place.to_string(), client, row)
    }

    pub(super) fn hooks(&self) -> Hooks {
        Hooks { is_held: self.is_held.clone(), ..self.diagnostics.hooks() }
    }

    /// Puts what is about the whole processor into the row of its first link, or into one of its own.
    pub(super) fn note(&self, category: &'static str, text: impl FnOnce() -> String) {
        let (Some(trace), mut rows) = (&self.trace, self.rows.lock()) else { return };
        if rows.is_empty() {
            let (name, guest) = ("no link".into(), self.name.clone());
            rows.push(trace.row(RowInfo { name, guest, link: 0, side: 0, is_ivshmem: false }));
        }
        rows[0].note(category, text());
    }

    pub(super) fn trace_console(self: &Arc<Self>, console: &Stream) {
        if self.trace.is_some() {
            let this = Arc::downgrade(self);
            let mut lines = LineSplitter::new(move |line| {
                this.upgrade()
                    .into_iter()
                    .filter(|_| !line.is_empty())
                    .for_each(|it| it.note("console", || line.into()));
            });
            console.add_tap(move |bytes| lines.feed(bytes));
        }
    }

    /// The row of the link in `slot`. It is a new one if that link has changed since the last boot.
    fn row(
        &self,
        slot: usize,
        name: impl FnOnce() -> String,
        memory: &SharedMemory,
        side: u16,
        is_ivshmem: bool,
    ) -> Option<Row> {
        let trace = self.trace.as_ref()?;
        let (link, mut rows) = (link_id(memory), self.rows.lock());
        if rows.get(slot).is_none_or(|row| row.place() != (link, side)) {
            let row = trace.row(RowInfo {
                name: name(),
                guest: self.name.clone(),
                link,
                side,
                is_ivshmem,
            });
            let replaced = slot..rows.len().min(slot + 1);
            rows.splice(replaced, [row]);
        }
        Some(rows[slot].clone())
    }
}

//! Makes the commands of a system start together, when all their guests are ready.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct State {
    entered: usize,
    /// The guests that are neither ready nor have failed.
    booting: usize,
    ready: usize,
    is_open: bool,
}

#[derive(Default)]
pub(super) struct StartingLine {
    state: Mutex<State>,
    changed: Condvar,
}

/// A guest's place at the line. Once it is dropped, nobody waits for that guest, which may have failed.
pub(super) struct ReadyTicket(Arc<StartingLine>);

impl StartingLine {
    pub(super) fn enter(self: &Arc<Self>) -> ReadyTicket {
        self.change(|state| {
            (state.entered, state.booting) = (state.entered + 1, state.booting + 1)
        });
        ReadyTicket(self.clone())
    }

    /// Waits until no guest boots any more, and says whether all are ready.
    pub(super) fn await_all(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.booting > 0);
        state.ready == state.entered
    }

    /// No command starts before this, so that a checkpoint can come first.
    pub(super) fn open(&self) {
        self.change(|state| state.is_open = true);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}

impl ReadyTicket {
    pub(super) fn arrive(self) {
        self.0.change(|state| state.ready += 1);
    }

    pub(super) fn wait_for_the_others(self) {
        let line = self.0.clone();
        self.arrive();
        line.changed.wait_while(&mut line.state.lock(), |it| it.booting > 0 || !it.is_open);
    }
}

impl Drop for ReadyTicket {
    fn drop(&mut self) {
        self.0.change(|state| state.booting -= 1);
    }
}

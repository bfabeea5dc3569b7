//! Where the guests of a system wait for each other, so that their post-mortems show one moment.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::libc::SIGQUIT;
use parking_lot::{Condvar, Mutex};
use tandem_spec::Outcome;

use crate::stop::StopToken;

/// How long a guest that has timed out waits for the others to stop.
const STOP_TOGETHER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Ending {
    running: usize,
    /// The link and the side of each end at which a stopped guest was halted, with nothing waiting.
    idle_ends: BTreeSet<(u64, u16)>,
}

#[derive(Default)]
pub(crate) struct Rendezvous {
    wants_post_mortems: AtomicBool,
    /// The system's, if it has one.
    token: Option<StopToken>,
    ending: Mutex<Ending>,
    has_stopped: Condvar,
}

impl Rendezvous {
    pub(super) fn with_token(token: StopToken) -> Self {
        Self { token: Some(token), ..Self::default() }
    }

    /// Says that the guests are stopped because one has crashed or hangs.
    pub(crate) fn ask_for_post_mortems(&self) {
        self.wants_post_mortems.store(true, Ordering::SeqCst);
    }

    pub(super) fn wants_post_mortems(&self) -> bool {
        let reason = self.token.as_ref().and_then(StopToken::reason);
        self.wants_post_mortems.load(Ordering::SeqCst)
            || reason == Some(Outcome::Signalled(SIGQUIT))
    }

    pub(super) fn count_running_guest(&self) {
        self.ending.lock().running += 1;
    }

    /// Says that a guest has stopped for good, and at which ends it was idle.
    pub(super) fn count_stopped_guest(&self, idle_ends: impl IntoIterator<Item = (u64, u16)>) {
        let mut ending = self.ending.lock();
        ending.running -= 1;
        ending.idle_ends.extend(idle_ends);
        self.has_stopped.notify_all();
    }

    /// Call before leaving the links. A peer that still ran would react to the departure, and its
    /// post-mortem would no longer show where it hung.
    pub(super) fn await_stopped_guests(&self) {
        self.has_stopped.wait_while_for(
            &mut self.ending.lock(),
            |it| it.running > 0,
            STOP_TOGETHER,
        );
    }

    pub(super) fn was_idle(&self, end: (u64, u16)) -> bool {
        self.ending.lock().idle_ends.contains(&end)
    }
}

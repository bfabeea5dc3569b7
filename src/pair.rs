//! Two guests on one link, which nobody judges.

use std::time::{Duration, Instant};

use tandem_spec::{Error, Mode, Side};

use crate::guest::{Builder, start_unjudged};
use crate::link::Link;
use crate::vm::Vm;

/// Two guests in this process, linked without a socket. Dropping it stops both.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pair {
    /// The guest on side 0.
    pub a: Vm,
    /// The guest on side 1.
    pub b: Vm,
}

/// Describes a [`Pair`]; made by [`Pair::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PairBuilder {
    guests: [Builder; 2],
    modes: [Mode; 2],
    shm_bytes: Option<u64>,
}

impl Pair {
    /// Begins to describe a pair. Its link is the first mailbox of each guest.
    pub fn builder(a: Builder, b: Builder) -> PairBuilder {
        PairBuilder { guests: [a, b], modes: Default::default(), shm_bytes: None }
    }

    /// [`Vm::wait_ready`] for both, within one `timeout`.
    pub fn wait_ready(&self, timeout: Duration) -> Result<(), Error> {
        let started = Instant::now();
        self.a.wait_ready(timeout).map_err(|error| error.about("guest a"))?;
        self.b
            .wait_ready(timeout.saturating_sub(started.elapsed()))
            .map_err(|error| error.about("guest b"))
    }
}

impl PairBuilder {
    /// The mode of each end; [`Mode::Both`] by default.
    pub fn modes(mut self, a: Mode, b: Mode) -> Self {
        self.modes = [a, b];
        self
    }

    /// The size of the shared memory, as in [`Link::shm_bytes`](crate::Link::shm_bytes).
    pub fn shm_bytes(mut self, size: u64) -> Self {
        self.shm_bytes = Some(size);
        self
    }

    /// Starts both guests. Each [waits for its peers](Builder::wait_for_peers), so neither runs if
    /// the other cannot start.
    pub fn start(&self) -> Result<Pair, Error> {
        let link = self.shm_bytes.into_iter().fold(Link::local(), Link::shm_bytes);
        let [a, b] = [Side::Zero, Side::One].map(|side| {
            let mode = self.modes[side.index()];
            let mut guest = self.guests[side.index()].clone().wait_for_peers(true);
            guest.spec.mode = Some(mode);
            guest.attachments.links.mailboxes.insert(0, link.clone().side(side).mode(mode));
            guest
        });
        let [a, b] = start_unjudged([("a", a), ("b", b)])?;
        Ok(Pair { a, b })
    }
}

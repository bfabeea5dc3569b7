//! When an eventfd is attached as an irqfd, and when the VMM relays its signals.
//!
//! KVM delivers whatever comes to an attached irqfd, so a mask must detach it. To attach an idle one
//! is slow and stops the vCPUs, so after a short mask that is left to the next signal. With a signal
//! waiting, KVM's race in an attach cannot give more interrupts than signals, and no vCPU has to stop.
//! The price is that a signal of another irqfd can overtake that one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_os::EventFlag;

use crate::host::{Host, Msi, Result, Rewatch, Route};

/// After a mask shorter than this, the attach is left to the next signal. A guest that causes two
/// detaches within this time is taken to mask all the time.
const SHORT_MASK: Duration = Duration::from_millis(10);
/// Such a guest's irqfd stays detached until this many signals have come with no mask between.
pub(crate) const RELAYS: u32 = 16;
/// One signal during a short mask is usual, and not worth a change of the event loop's watches.
const MASKED_WAKEUPS: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The VMM relays this many signals before it attaches.
    Detached(u32),
    /// The signal that was waiting may still be in KVM's work queue.
    Fresh(Msi),
    Settled(Msi),
}

pub(super) struct Irqfd {
    signal: Arc<EventFlag>,
    route: Route,
    state: State,
    last_mask: Option<Instant>,
    last_detach: Option<Instant>,
    /// How often the event loop has woken for it since it was masked.
    masked_wakeups: u8,
    rewatch: Rewatch,
}

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|at| at.elapsed() < SHORT_MASK)
}

/// Attaches those that have not just been masked, each with its message. One call is much cheaper than one for each.
pub(super) fn attach_unless_just_masked(
    host: &dyn Host,
    mut irqfds: Vec<(&mut Irqfd, Msi)>,
) -> Result {
    irqfds.retain(|(it, _)| it.attached_to().is_none() && !is_recent(it.last_mask));
    if irqfds.is_empty() {
        return Ok(());
    }
    host.attach(&Vec::from_iter(irqfds.iter().map(|(it, msi)| (it.route, *msi, &*it.signal))))?;
    for (irqfd, msi) in irqfds {
        // KVM delivers a waiting signal but leaves it in the counter, where we would find it again.
        irqfd.signal.take();
        irqfd.state = State::Settled(msi);
    }
    Ok(())
}

/// Detaches irqfds whose vectors the guest has masked or reprogrammed. On an older host a detach can
/// take longer than [`SHORT_MASK`], so the time spent here is left out of the guest's intervals.
pub(super) fn mask(host: &dyn Host, mut irqfds: Vec<&mut Irqfd>) -> Result {
    let are_often = Vec::from_iter(irqfds.iter().map(|it| match it.state {
        State::Detached(0) => None,
        State::Detached(_) => Some(true),
        _ => Some(is_recent(it.last_detach)),
    }));
    irqfds.iter_mut().try_for_each(|it| it.detach(host))?;
    let now = Instant::now();
    for (irqfd, is_often) in irqfds.into_iter().zip(are_often) {
        irqfd.state = State::Detached(if is_often == Some(true) { RELAYS } else { 0 });
        (irqfd.last_mask, irqfd.last_detach) = (Some(now), is_often.map(|_| now));
    }
    Ok(())
}

impl Irqfd {
    pub(super) fn new(host: &dyn Host, signal: Arc<EventFlag>, rewatch: Rewatch) -> Self {
        let (route, state) = (host.new_route(), State::Detached(0));
        Self {
            signal,
            route,
            state,
            last_mask: None,
            last_detach: None,
            masked_wakeups: 0,
            rewatch,
        }
    }

    /// The message that KVM sends for a signal, if it is attached.
    pub(super) fn attached_to(&self) -> Option<Msi> {
        match self.state {
            State::Detached(_) => None,
            State::Fresh(msi) | State::Settled(msi) => Some(msi),
        }
    }

    /// Whether the next live signal is left in the eventfd for [`Self::attach_if_raised`].
    pub(super) fn is_due(&self) -> bool {
        self.state == State::Detached(0)
    }

    /// Delivers the waiting signal and all later ones as `msi`.
    pub(super) fn attach_if_raised(&mut self, host: &dyn Host, msi: Msi) -> Result {
        if self.signal.is_raised() {
            host.attach_raised(self.route, msi, &self.signal)?;
            self.signal.take();
            self.state = State::Fresh(msi);
        }
        Ok(())
    }

    /// Returns when each signal so far is in a local APIC or in the eventfd.
    pub(super) fn flush(&mut self, host: &dyn Host) -> Result {
        match self.state {
            State::Settled(msi) if msi.names_one_cpu() => Ok(()),
            _ => self.detach(host),
        }
    }

    /// Detaches it, and forgets how the guest has used it.
    pub(super) fn detach(&mut self, host: &dyn Host) -> Result {
        if self.attached_to().is_some() {
            host.detach(self.route, &self.signal)?;
        }
        (self.state, self.last_mask, self.last_detach) = (State::Detached(0), None, None);
        Ok(())
    }

    /// Returns whether the event loop should go on watching. Further signals merge in the eventfd, and
    /// a guest that polls, or never wants them, should not pay for a wake-up with each.
    pub(super) fn count_masked_wakeup(&mut self) -> bool {
        self.masked_wakeups += 1;
        self.masked_wakeups < MASKED_WAKEUPS
    }

    pub(super) fn unmask(&mut self) {
        if std::mem::take(&mut self.masked_wakeups) == MASKED_WAKEUPS {
            (self.rewatch)();
        }
    }

    pub(super) fn count_relay(&mut self) {
        if let State::Detached(left) = &mut self.state {
            *left = left.saturating_sub(1);
        }
    }
}

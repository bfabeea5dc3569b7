//! The receiving half: the mailbox's own mask and status, over its [`Vectors`].
//!
//! Sets of events are bits: [`Event::index`] for the peer's, and [`LINK_CHANGE`].

use std::sync::Arc;

use tandem_link::{CHANNELS, EVENTS, End, Event};
use tandem_os::EventFlag;

use super::{Mode, Step, Tracer, VectorState};
use crate::host::{Host, Msi, Result};
use crate::pci::vectors::{ALL, Fate, Vectors, Way, Witness};

pub(super) const LINK_CHANGE: u64 = 1 << EVENTS;

const ENABLE_CHANNELS: u32 = 0xff;
const ENABLE_LINK: u32 = 1 << 31;

pub(super) fn bit(event: Event) -> u64 {
    1 << event.index()
}

/// One kind of event on every channel.
pub(super) fn every(kind: fn(usize) -> Event) -> u64 {
    (0..CHANNELS).map(|channel| bit(kind(channel))).sum()
}

/// As a status register shows `events`: a bit for each channel that has one of this kind.
pub(super) fn by_channel(kind: fn(usize) -> Event, events: u64) -> u32 {
    (0..CHANNELS).filter(|&channel| events & bit(kind(channel)) != 0).map(|n| 1 << n).sum()
}

pub(super) struct Inbox {
    pub(super) vectors: Vectors,
    link_change: Arc<EventFlag>,
    /// The IEN register.
    enable: u32,
    /// With one vector for all, an event stays in the status after its interrupt. This is all that
    /// the guest sees of the mode, and it is independent of the way, so that tracing is unseen.
    shares_vector: bool,
}

impl Inbox {
    pub(super) fn new(
        host: Arc<dyn Host>,
        end: &End,
        mode: Mode,
        tracer: Option<Tracer>,
    ) -> Result<Self> {
        let shares_vector = mode == Mode::Simple;
        let way = if shares_vector || tracer.is_some() { Way::Relayed } else { Way::Direct };
        let mut vectors = Vectors::new(host, mode.vectors(), way);
        vectors.witness = tracer.map(witness);
        let link_change = Arc::new(EventFlag::new()?);
        let mut inbox = Self { vectors, link_change, enable: 0, shares_vector };
        inbox.set_enable(if shares_vector { 0 } else { ENABLE_CHANNELS })?;
        for signal in Event::all().map(|event| end.incoming(event)).chain([&inbox.link_change]) {
            inbox.vectors.connect(signal.clone())?;
        }
        Ok(inbox)
    }

    pub(super) fn enable(&self) -> u32 {
        self.enable
    }

    pub(super) fn set_enable(&mut self, value: u32) -> Result {
        self.enable = value & (ENABLE_CHANNELS | ENABLE_LINK);
        let channels = (0..CHANNELS).filter(|channel| value >> channel & 1 != 0);
        let events: u64 = channels.map(|it| bit(Event::Data(it)) | bit(Event::TxDone(it))).sum();
        self.vectors.set_enabled(events | if value & ENABLE_LINK == 0 { 0 } else { LINK_CHANGE })
    }

    /// The peer's events that this process took from their eventfds.
    pub(super) fn received(&self) -> u64 {
        self.vectors.count_taken(!LINK_CHANGE)
    }

    pub(super) fn announce_link_change(&mut self) {
        // Nobody else holds this eventfd, so raising it cannot block.
        self.link_change.raise();
        self.vectors.collect(LINK_CHANGE);
    }

    /// Those of `events` that the status registers show.
    pub(super) fn waiting(&mut self, events: u64) -> u64 {
        if self.shares_vector { self.vectors.unconsumed(events) } else { self.vectors.held(events) }
    }

    /// As [`Self::waiting`], and they wait no longer.
    pub(super) fn consume(&mut self, events: u64) -> u64 {
        let relayed = self.vectors.unconsumed(events);
        let held = self.vectors.consume(events);
        if self.shares_vector { relayed } else { held }
    }

    /// Does nothing in the modes where an ACK may never reach the VMM.
    pub(super) fn acknowledge(&mut self, channel: usize) {
        if self.shares_vector {
            self.vectors.consume(bit(Event::Data(channel)));
        }
    }

    pub(super) fn vector_states(&mut self) -> Vec<VectorState> {
        let vectors = &mut self.vectors;
        let (held, pending) = (vectors.held(ALL), vectors.pending());
        let [held, live] = [held, vectors.live(ALL)].map(|events| vectors.vectors_of(events));
        let state = |(vector, (Msi { address, data }, masked)): (usize, _)| {
            let [pending, held, live] = [pending, held, live].map(|set| set >> vector & 1 != 0);
            VectorState { address, data, masked, pending, held, live }
        };
        vectors.msix().entries().enumerate().map(state).collect()
    }
}

fn witness(tracer: Tracer) -> Witness {
    Box::new(move |fate, source| {
        let Some(event) = Event::from_index(source) else { return };
        tracer(match fate {
            Fate::Held => Step::Hold(event),
            Fate::Delivered => Step::Deliver(event),
            Fate::Consumed => Step::Poll(event),
        });
    })
}

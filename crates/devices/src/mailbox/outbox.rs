//! The sending half: from the guest's writes to the peer's eventfds.

use std::sync::Arc;

use tandem_link::{CHANNELS, End, Event, Peer};
use tandem_os::EventFlag;

use super::layout::{self, DOORBELL_BAR, PLAIN_WORD, PORT_DOORBELL_BAR, REGISTER_BAR};
use super::{Mode, Step, Tracer};
use crate::bus::Space;
use crate::host::{Host, Result, Trap};
use crate::shortcut::{Bindings, Ioeventfds};

pub(super) struct Outbox {
    host: Arc<dyn Host>,
    peer: Peer,
    /// Whether writes bypass the VMM where they can.
    direct: bool,
    ioeventfds: Ioeventfds,
    bars: [Option<u64>; 6],
    /// The kernel would drop a 1 without storing it, so once a channel has carried another
    /// word, its DATA register always exits.
    carries_words: [bool; CHANNELS],
    tracer: Option<Tracer>,
    /// The events that this process signalled.
    pub(super) sent: u64,
}

impl Outbox {
    pub(super) fn new(host: Arc<dyn Host>, end: &End, mode: Mode, tracer: Option<Tracer>) -> Self {
        Self {
            host,
            peer: end.peer(),
            direct: mode == Mode::Both && tracer.is_none(),
            tracer,
            ioeventfds: Ioeventfds::default(),
            bars: [None; 6],
            carries_words: std::array::from_fn(|channel| end.own_word(channel) != PLAIN_WORD),
            sent: 0,
        }
    }

    pub(super) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The channels whose DATA register fell back to the exit path.
    pub(super) fn fallen_back(&self) -> Vec<usize> {
        (0..CHANNELS).filter(|&channel| self.direct && self.carries_words[channel]).collect()
    }

    /// The signal for `event`. Raise it after letting go of the device's lock.
    pub(super) fn send(&mut self, event: Event) -> Arc<EventFlag> {
        self.sent += 1;
        self.tracer.iter().for_each(|tracer| tracer(Step::Signal(event)));
        self.peer.signal(event).clone()
    }

    /// Call before storing `word`.
    pub(super) fn prepare_for(&mut self, channel: usize, word: u32) -> Result {
        if word == PLAIN_WORD || self.carries_words[channel] {
            return Ok(());
        }
        self.carries_words[channel] = true;
        self.rebind()
    }

    pub(super) fn set_peer(&mut self, peer: &Peer) -> Result {
        self.tracer
            .iter()
            .filter(|_| peer.attachments > 0)
            .for_each(|it| it(Step::Peer(peer.attached)));
        self.peer = peer.clone();
        self.rebind()
    }

    /// Returns where the BAR was.
    pub(super) fn place_bar(&mut self, bar: usize, address: Option<u64>) -> Result<Option<u64>> {
        let old = std::mem::replace(&mut self.bars[bar], address);
        self.rebind().map(|()| old)
    }

    fn rebind(&mut self) -> Result {
        let mut wanted = Bindings::new();
        for event in Event::all().filter(|_| self.direct) {
            let mut want = |bar: usize, space, offset: u64, value| {
                let trap = self.bars[bar].map(|base| Trap { space, address: base + offset, value });
                wanted.extend(trap.map(|trap| (trap, self.peer.signal(event).clone())));
            };
            want(DOORBELL_BAR, Space::Memory, layout::doorbell_for(event), None);
            want(PORT_DOORBELL_BAR, Space::Ports, layout::doorbell_for(event), None);
            if !matches!(event, Event::Data(channel) if self.carries_words[channel]) {
                want(REGISTER_BAR, Space::Memory, layout::register_for(event), Some(PLAIN_WORD));
            }
        }
        self.ioeventfds.update(&*self.host, wanted)
    }
}

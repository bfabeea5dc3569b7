//! The sending half: from the guest's writes to the peer's eventfds.

use std::sync::Arc;

use tandem_link::{CHANNELS, EVENTS, End, Event, Peer, SharedMemory};
use tandem_os::EventFlag;

use super::layout::{self, DOORBELL_BAR, PLAIN_WORD, PORT_DOORBELL_BAR, REGISTER_BAR, WORD_PAGE};
use crate::delivery::{Bindings, DeliveryPath, Ioeventfds};
use crate::host::{Host, Result, Space, Trap, move_memory};
use crate::observer::{Observers, Step};

pub(super) struct Outbox {
    host: Arc<dyn Host>,
    peer: Peer,
    ioeventfds: Ioeventfds,
    bars: [Option<u64>; 6],
    /// An ioeventfd does not store the value that was written. So once a channel has carried a word
    /// other than 1, its DATA register always exits, or the peer would read that old word for a 1.
    carries_words: [bool; CHANNELS],
    /// The page of the words, once the guest has it in its memory. It can then store a word unseen,
    /// so no DATA register has an ioeventfd.
    word_page: Option<Arc<SharedMemory>>,
    /// While observers listen, the page is not mapped. This has each word that the guest has stored
    /// or loaded there, until the doorbell of the event that it belongs to.
    touched: [Option<u32>; EVENTS],
    observers: Observers,
    /// How many events the VMM signalled itself, and not through an ioeventfd.
    pub(super) sent: u64,
}

impl Outbox {
    pub(super) fn new(
        host: Arc<dyn Host>,
        end: &End,
        path: DeliveryPath,
        observers: Observers,
    ) -> Self {
        Self {
            host,
            peer: end.peer(),
            observers,
            ioeventfds: Ioeventfds::new(path),
            bars: [None; 6],
            carries_words: std::array::from_fn(|channel| end.own_word(channel) != PLAIN_WORD),
            word_page: None,
            touched: [None; EVENTS],
            sent: 0,
        }
    }

    pub(super) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The channels on which the guest writes a DATA register that has lost its ioeventfd.
    pub(super) fn channels_on_exit_path(&self) -> Vec<usize> {
        (0..CHANNELS)
            .filter(|&channel| self.ioeventfds.are_in_use() && self.carries_words[channel])
            .collect()
    }

    /// Counts `event` and returns its eventfd. Raise that after releasing the device's lock.
    pub(super) fn send(&mut self, event: Event, word: Option<u32>) -> Arc<EventFlag> {
        self.sent += 1;
        let word = word.or(self.touched[event.index()].take());
        self.observers.notify(Step::Signal { event, word });
        self.peer.signal(event).clone()
    }

    /// Unbinds the channel's DATA ioeventfd if `word` is not 1. Call this before storing `word`.
    pub(super) fn prepare_for(&mut self, channel: usize, word: u32) -> Result {
        if word == PLAIN_WORD && self.word_page.is_none() || self.carries_words[channel] {
            return Ok(());
        }
        self.carries_words[channel] = true;
        self.rebind()
    }

    /// Call after a restore: unbinds the DATA ioeventfd of each channel whose restored word is not 1.
    pub(super) fn follow_words(&mut self, end: &End) -> Result {
        self.touched = [None; EVENTS];
        if self.word_page.is_some() {
            return Ok(());
        }
        (0..CHANNELS).try_for_each(|channel| self.prepare_for(channel, end.own_word(channel)))
    }

    /// Maps the page of the words at the guest's first access to it; call it before that access
    /// returns. Mapping it earlier would cost every guest its ioeventfds on DATA. With observers the page
    /// stays unmapped, and the `touched` word is recorded for them.
    pub(super) fn use_word_page(&mut self, end: &End, touched: Option<(Event, u32)>) -> Result {
        if !self.observers.is_empty() {
            touched.into_iter().for_each(|(event, word)| self.touched[event.index()] = Some(word));
        } else if self.word_page.is_none() {
            self.word_page = Some(end.word_page().clone());
            self.rebind()?;
            self.move_word_page(None)?;
        }
        Ok(())
    }

    fn move_word_page(&self, old_bar: Option<u64>) -> Result {
        let [from, to] = [old_bar, self.bars[DOORBELL_BAR]].map(|bar| Some(bar? + WORD_PAGE));
        self.word_page.iter().try_for_each(|page| move_memory(&*self.host, page, from, to))
    }

    pub(super) fn set_peer(&mut self, peer: &Peer) -> Result {
        if peer.attachments > 0 {
            self.observers.notify(Step::Peer { id: None, is_attached: peer.attached });
        }
        self.peer = peer.clone();
        self.rebind()
    }

    /// Records the BAR's new address, moves its ioeventfds, and returns the old address.
    pub(super) fn place_bar(&mut self, bar: usize, address: Option<u64>) -> Result<Option<u64>> {
        let old = std::mem::replace(&mut self.bars[bar], address);
        if bar == DOORBELL_BAR {
            self.move_word_page(old)?;
        }
        self.rebind().map(|()| old)
    }

    fn rebind(&mut self) -> Result {
        let Self { host, peer, ioeventfds, bars, carries_words, word_page, .. } = self;
        ioeventfds.update(&**host, || {
            let mut wanted = Bindings::new();
            for event in Event::all() {
                let mut want = |bar: usize, space, offset: u64, value| {
                    if let Some(base) = bars[bar] {
                        let trap = Trap { space, address: base + offset, value };
                        wanted.insert(trap, peer.signal(event).clone());
                    }
                };
                want(DOORBELL_BAR, Space::Memory, layout::doorbell_for(event), None);
                want(PORT_DOORBELL_BAR, Space::Ports, layout::doorbell_for(event), None);
                if !matches!(event, Event::Data(n) if carries_words[n] || word_page.is_some()) {
                    let offset = layout::register_for(event);
                    want(REGISTER_BAR, Space::Memory, offset, Some(PLAIN_WORD));
                }
            }
            wanted
        })
    }
}

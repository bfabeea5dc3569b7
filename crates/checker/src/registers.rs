//! The rules of the mailbox's and of ivshmem's registers.

use std::collections::BTreeSet;

use tandem_devices::mailbox::{DOORBELL_BAR, MSIX_BAR, PLAIN_WORD, PORT_DOORBELL_BAR, WORD_PAGE};
use tandem_devices::observer::{Access, Source, Step};
use tandem_link::{CHANNELS, Event};
use tandem_spec::FindingKind;

use crate::mistake::Mistake;

#[derive(Clone, Copy, Default)]
struct Channel {
    /// The last word that the guest wrote, until the peer acknowledges it.
    untaken: Option<u32>,
    /// An upper bound on the acknowledgements that the guest may still give. It is not exact,
    /// because a signal that is held and then delivered is counted both times.
    arrivals: u64,
    awaits_acknowledgement: bool,
    is_polled: bool,
}

/// The state of one device, for one boot.
#[derive(Clone, Default)]
pub struct RegisterChecker {
    channels: [Channel; CHANNELS],
    /// The ivshmem peers that have left. A driver cannot know that, so it may still ring them.
    former_peers: BTreeSet<u16>,
    present_peers: BTreeSet<u16>,
}

impl RegisterChecker {
    /// Takes in the next step. Only one that the guest itself has made can be a mistake.
    pub fn see(&mut self, step: Step) -> Option<Mistake> {
        match step {
            Step::Signal { event: Event::Data(channel), word: Some(word) } => {
                return self.write(channel, word);
            }
            Step::Signal { event: Event::TxDone(channel), word } => {
                return self.acknowledge(channel, word.is_some());
            }
            Step::Ring { peer, vector, is_heard: false } => return self.ring_nobody(peer, vector),
            Step::BadAccess(access) => return Some(bad_access(access)),
            Step::Hold(Source::Event(event)) | Step::Deliver(Source::Event(event)) => match event {
                Event::TxDone(channel) => self.channels[channel].untaken = None,
                Event::Data(channel) => {
                    self.channels[channel].arrivals += 1;
                    self.channels[channel].awaits_acknowledgement =
                        matches!(step, Step::Deliver(_));
                }
            },
            Step::Poll(Source::Event(Event::Data(channel))) => {
                self.channels[channel].is_polled = true
            }
            Step::Peer { id: None, is_attached: false } => {
                self.channels.iter_mut().for_each(|it| it.untaken = None)
            }
            Step::Peer { id: Some(id), is_attached: true } => {
                self.former_peers.remove(&id);
                self.present_peers.insert(id);
            }
            Step::Peer { id: Some(id), is_attached: false } => {
                self.present_peers.remove(&id);
                self.former_peers.insert(id);
            }
            _ => {}
        }
        None
    }

    /// The mistake of ending with `source` held for the reason `why`, if it is one. A driver need
    /// not want TX_DONE, and one that polls has its events held on purpose.
    pub fn held_at_end(&self, source: Source, why: &str) -> Option<Mistake> {
        match source {
            Source::Event(Event::TxDone(_)) => None,
            Source::Event(Event::Data(channel)) if self.channels[channel].is_polled => None,
            _ => Some(mistake(
                FindingKind::HeldEvent,
                format!("{source} is still held at the end: {why}"),
            )),
        }
    }

    /// The channels whose last DATA has interrupted the guest, and has had no acknowledgement.
    pub fn unacknowledged(&self) -> impl Iterator<Item = usize> {
        (0..CHANNELS).filter(|&channel| self.channels[channel].awaits_acknowledgement)
    }

    fn write(&mut self, channel: usize, word: u32) -> Option<Mistake> {
        // The plain word is only a doorbell, and doorbells may merge.
        let lost = self.channels[channel]
            .untaken
            .replace(word)
            .filter(|&old| (old, word) != (PLAIN_WORD, PLAIN_WORD))?;
        Some(Mistake {
            kind: FindingKind::Overrun,
            message: format!(
                "DATA on channel {channel} is written again before the peer has taken its word"
            ),
            detail: Some(format!("{word:#x} overwrites {lost:#x}")),
        })
    }

    fn acknowledge(&mut self, channel: usize, is_by_read: bool) -> Option<Mistake> {
        let Channel { arrivals, awaits_acknowledgement, .. } = &mut self.channels[channel];
        *awaits_acknowledgement = false;
        if let Some(fewer) = arrivals.checked_sub(1) {
            *arrivals = fewer;
            return None;
        }
        let how = if is_by_read { ", with a read of its word," } else { "" };
        Some(mistake(
            FindingKind::SpuriousAck,
            format!("channel {channel} is acknowledged{how} and no DATA has come"),
        ))
    }

    fn ring_nobody(&self, peer: u16, vector: u16) -> Option<Mistake> {
        let message = match () {
            () if self.former_peers.contains(&peer) => return None,
            () if self.present_peers.contains(&peer) => {
                format!("a doorbell names vector {vector} of peer {peer}, which has no such vector")
            }
            () => format!("a doorbell names vector {vector} of peer {peer}, which does not exist"),
        };
        Some(mistake(FindingKind::BadDoorbell, message))
    }
}

fn mistake(kind: FindingKind, message: String) -> Mistake {
    Mistake { kind, message, detail: None }
}

fn bad_access(access: Access) -> Mistake {
    let Access { bar, offset, width, is_write } = access;
    let why = match (bar, is_write) {
        (MSIX_BAR, _) => "the MSI-X table takes only aligned writes of 4 or 8 bytes",
        _ if width != 4 || offset % 4 != 0 => "registers take only aligned accesses of 4 bytes",
        (DOORBELL_BAR, true) if offset >= WORD_PAGE => "a side can write only its own words",
        (PORT_DOORBELL_BAR | DOORBELL_BAR, true) => {
            return mistake(
                FindingKind::BadDoorbell,
                format!("{access}: no channel has that doorbell"),
            );
        }
        (_, true) => "no register there can be written",
        (_, false) => "no register there can be read",
    };
    mistake(FindingKind::BadAccess, format!("{access}: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(steps: &[Step]) -> Vec<&'static str> {
        let mut checker = RegisterChecker::default();
        steps.iter().filter_map(|&step| Some(checker.see(step)?.kind.name())).collect()
    }

    #[test]
    fn a_word_is_safe_once_it_is_taken_or_its_peer_has_left() {
        let write = |word| Step::Signal { event: Event::Data(2), word: Some(word) };
        let taken = |channel| Step::Hold(Source::Event(Event::TxDone(channel)));
        let left = Step::Peer { id: None, is_attached: false };
        assert_eq!(kinds(&[write(5), taken(2), write(5), left, write(1), write(1)]), [""; 0]);
        assert_eq!(kinds(&[write(5), taken(1), write(5), write(1)]), ["overrun"; 2]);
    }

    #[test]
    fn each_acknowledgement_needs_its_own_data() {
        let (data, ack) = (
            Step::Deliver(Source::Event(Event::Data(0))),
            Step::Signal { event: Event::TxDone(0), word: None },
        );
        assert_eq!(kinds(&[data, data, ack, ack]), [""; 0]);
        assert_eq!(kinds(&[data, ack, ack]), ["spurious_ack"]);
    }

    #[test]
    fn a_doorbell_for_a_peer_that_has_left_is_no_mistake() {
        let ring = Step::Ring { peer: 1, vector: 3, is_heard: false };
        let peer = |is_attached| Step::Peer { id: Some(1), is_attached };
        assert_eq!(kinds(&[ring, peer(true), ring, peer(false), ring]), ["bad_doorbell"; 2]);
    }
}

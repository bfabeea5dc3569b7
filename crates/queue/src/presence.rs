//! Detects that the other end has gone, from its life word and from the link's state.
//!
//! The *life word* is a counter in each side's control block that is odd while the side has the
//! queue open. It grows by one at an open or a close, and by two at an open that follows a death.

use crate::platform::LinkNews;

/// The value of a life word after its side opens the queue: the next odd number.
pub(crate) fn opened(life: u32) -> u32 {
    life.wrapping_add(1) | 1
}

pub(crate) struct Presence {
    /// The peer's life word when we last read it.
    seen: u32,
    /// We have reported this peer's departure, even if its life word does not show one.
    is_departure_reported: bool,
}

impl Presence {
    pub(crate) fn new(life: u32) -> Self {
        Self { seen: life, is_departure_reported: false }
    }

    /// Whether an end has gone since the last call.
    #[inline]
    pub(crate) fn has_left(&mut self, life: u32, news: LinkNews) -> bool {
        let is_unchanged = life == self.seen;
        if is_unchanged && news == LinkNews::Quiet {
            return false;
        }
        let was_absent = self.seen.is_multiple_of(2) || self.is_departure_reported;
        let is_successor = was_absent && life == opened(self.seen);
        (self.seen, self.is_departure_reported) = (life, is_unchanged || news == LinkNews::Lost);
        // If the word shows only that a successor has opened, there is no new departure. A
        // lost link means that the successor has gone too.
        !is_successor || news == LinkNews::Lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::LinkNews::{Lost, Quiet, Replaced};

    /// Each case is the life word at our open, and then what each check sees and must report.
    #[test]
    fn each_departure_is_reported_once_and_no_arrival_is() {
        type Look = (u32, LinkNews, bool);
        let cases: [(u32, &[Look]); 9] = [
            (0, &[(0, Quiet, false), (1, Quiet, false), (2, Quiet, true), (2, Quiet, false)]),
            (2, &[(2, Quiet, false), (4, Quiet, true), (5, Quiet, false)]),
            (1, &[(3, Quiet, true), (3, Quiet, false)]),
            (1, &[(1, Lost, true), (1, Quiet, false), (3, Quiet, false), (4, Quiet, true)]),
            (1, &[(3, Replaced, true), (5, Quiet, true)]),
            (1, &[(1, Replaced, true), (3, Quiet, false)]),
            (1, &[(2, Quiet, true), (3, Replaced, false)]),
            (0, &[(0, Lost, true), (1, Lost, true), (3, Quiet, false)]),
            (u32::MAX, &[(0, Quiet, true), (1, Quiet, false)]),
        ];
        for (life, looks) in cases {
            let mut presence = Presence::new(life);
            for &(life, news, expected) in looks {
                assert_eq!(presence.has_left(life, news), expected, "{life} in {looks:?}");
            }
        }
    }
}

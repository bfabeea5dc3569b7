//! Tells when the other end has gone, from its life word and from the link.
//!
//! The word is odd while its side has the queue open. It grows by one at an open or a close, and by
//! two at an open that follows a death.

use crate::LinkNews;

pub(crate) fn opened(life: u32) -> u32 {
    life.wrapping_add(1) | 1
}

pub(crate) struct Presence {
    /// The peer's life word at the last look.
    seen: u32,
    /// That life's end was reported, although the word does not show it.
    is_mourned: bool,
}

impl Presence {
    pub(crate) fn new(life: u32) -> Self {
        Self { seen: life, is_mourned: false }
    }

    /// Whether an end has gone since the last call.
    #[inline]
    pub(crate) fn has_left(&mut self, life: u32, news: LinkNews) -> bool {
        let is_unchanged = life == self.seen;
        if is_unchanged && news == LinkNews::Quiet {
            return false;
        }
        let was_absent = self.seen.is_multiple_of(2) || self.is_mourned;
        let is_successor = was_absent && life == opened(self.seen);
        (self.seen, self.is_mourned) = (life, is_unchanged || news == LinkNews::Lost);
        // If a successor is here already, the link's loss is old news.
        !is_successor || news == LinkNews::Lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LinkNews::{Lost, Quiet, Replaced};

    /// The life word at our open, and then what each look sees and must report.
    #[test]
    fn each_departure_is_reported_once_and_no_arrival_is() {
        type Look = (u32, LinkNews, bool);
        let stories: [(u32, &[Look]); 9] = [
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
        for (life, looks) in stories {
            let mut presence = Presence::new(life);
            for &(life, news, expected) in looks {
                assert_eq!(presence.has_left(life, news), expected, "{life} in {looks:?}");
            }
        }
    }
}

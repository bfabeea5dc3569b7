//! Numbers that look random, and follow from what was mixed into them.

/// SplitMix64. Users keep seeds, so these numbers must not change with the version of a library.
#[derive(Clone, Copy)]
pub(crate) struct Dice(pub(crate) u64);

impl Dice {
    pub(crate) fn with(mut self, number: u64) -> Self {
        Self(self.roll() ^ number)
    }

    pub(crate) fn with_text(self, text: &str) -> Self {
        text.bytes().map(u64::from).fold(self.with(text.len() as u64), Self::with)
    }

    pub(crate) fn below(&mut self, end: u64) -> u64 {
        self.roll() % end
    }

    pub(crate) fn comes_up(&mut self, chance: f64) -> bool {
        ((self.roll() >> 11) as f64) < chance * (1u64 << 53) as f64
    }

    fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_numbers_are_those_of_splitmix64() {
        assert_eq!(super::Dice(0).roll(), 0xe220_a839_7b1d_cdaf);
    }
}

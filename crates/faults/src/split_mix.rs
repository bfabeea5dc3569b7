//! Numbers that look random, and follow from what was mixed into them.

/// Written out here because users keep seeds, so the numbers must not change with a library's version.
#[derive(Clone, Copy)]
pub(crate) struct SplitMix64(pub(crate) u64);

impl SplitMix64 {
    pub(crate) fn with(mut self, number: u64) -> Self {
        Self(self.next() ^ number)
    }

    pub(crate) fn with_text(self, text: &str) -> Self {
        text.bytes().map(u64::from).fold(self.with(text.len() as u64), Self::with)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::try_from(self.next() % choices.len() as u64).expect("it is below a length")]
    }

    pub(crate) fn comes_up(&mut self, chance: f64) -> bool {
        ((self.next() >> 11) as f64) < chance * (1u64 << 53) as f64
    }

    fn next(&mut self) -> u64 {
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
        assert_eq!(super::SplitMix64(0).next(), 0xe220_a839_7b1d_cdaf);
    }
}

//! Choices drawn from a fuzzer's bytes. Past their end, each is zero.

pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

impl Input<'_> {
    pub(crate) fn has_more(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.0.split_off_first().copied().unwrap_or(0))
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub(crate) fn word(&mut self) -> u32 {
        u32::from_le_bytes(self.array())
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        usize::from(if limit <= 256 {
            self.byte().into()
        } else {
            u16::from_le_bytes(self.array())
        }) % limit
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    pub(crate) fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..self.below(most + 1)).map(|_| self.byte()).collect()
    }

    /// Of a width that a CPU can ask for.
    pub(crate) fn access(&mut self) -> Vec<u8> {
        let width = self.pick(&[4, 4, 4, 4, 1, 2, 3, 8]);
        self.array::<8>()[..width].into()
    }

    /// Changes up to `most` places of what was valid, mostly to numbers at which arithmetic fails.
    pub(crate) fn spoil(&mut self, bytes: &mut Vec<u8>, most: usize) {
        for _ in 0..self.below(most + 1) {
            let (at, any) = (self.below(bytes.len().max(1)), u64::from_le_bytes(self.array()));
            let value = self.pick(&[
                any,
                any,
                0,
                1,
                u64::MAX,
                i64::MAX.cast_unsigned(),
                1 << 31,
                0xffff_fff0,
            ]);
            let width = self.pick(&[1, 2, 4, 8]);
            let place = bytes.iter_mut().skip(at / width * width).take(width);
            place.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
        if self.one_in(8) {
            bytes.truncate(self.below(bytes.len() + 1));
        }
    }
}

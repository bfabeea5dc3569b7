use std::collections::VecDeque;

/// The latest output of a console, and how much of it the host has not read.
#[derive(Default)]
pub(crate) struct Transcript {
    bytes: VecDeque<u8>,
    unread: usize,
}

impl Transcript {
    /// Past this, the oldest bytes go, read or not.
    const CAPACITY: usize = 1 << 20;

    pub(crate) fn push(&mut self, byte: u8) {
        if self.bytes.len() == Self::CAPACITY {
            self.bytes.pop_front();
        }
        self.bytes.push_back(byte);
        self.unread = self.bytes.len().min(self.unread + 1);
    }

    pub(crate) fn unread(&self) -> usize {
        self.unread
    }

    pub(crate) fn read(&mut self, into: &mut [u8]) -> usize {
        let count = into.len().min(self.unread);
        let unread = self.bytes.range(self.bytes.len() - self.unread..);
        into.iter_mut().zip(unread).for_each(|(slot, &byte)| *slot = byte);
        self.unread -= count;
        count
    }
}

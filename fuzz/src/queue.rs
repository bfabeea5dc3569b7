//! A queue whose peer writes anywhere. tests/queue does the same to the C header.

use std::time::Duration;

use tandem_queue::{LinkNews, Platform, Queue, Region, Side, Want};

use crate::input::Input;

struct Alone;

impl Platform for Alone {
    fn now() -> u64 {
        0
    }

    fn ring(&mut self) {}

    fn collect(&mut self) -> LinkNews {
        LinkNews::Quiet
    }

    fn sleep<'a>(_: impl Iterator<Item = &'a Self>, _: u64) {
        unreachable!("no call here waits");
    }
}

/// Each slot and each message must lie within the rings.
pub fn queue(bytes: &[u8]) -> bool {
    let input = &mut Input(bytes);
    let mut words = vec![0u64; 80 + input.below(64)];
    let (start, size) = (words.as_mut_ptr().cast::<u8>(), 8 * words.len());
    let is_within = |at: *const u8, length| {
        start.addr() + 512 <= at.addr() && at.addr() + length <= start.addr() + size
    };
    // SAFETY: `words` outlives the ends, and is reached only through `start` meanwhile.
    let open = |side| Queue::open(unsafe { Region::new(start, size) }.unwrap(), side, Alone).ok();
    let (mut ends, mut has_received) = ([Side::Zero, Side::One].map(open), false);
    while input.has_more() {
        let side = input.pick(&[Side::Zero, Side::One]);
        match (input.below(16), &mut ends[side as usize]) {
            (0, end) => {
                *end = None;
                *end = open(side);
            }
            (1, _) => {
                let (at, any) = (4 * input.below(size / 4), input.word());
                let word = input.pick(&[any, 1, any & 0x1f8, any & 0x1ff | 1 << 31]);
                // SAFETY: within `words`.
                unsafe { start.add(input.pick(&[at, at, 128, 384])).cast::<u32>().write(word) };
            }
            (2, Some(end)) => _ = (end.arm(Want::Either), end.drain(Duration::ZERO)),
            (3..9, Some(end)) => {
                let length = input.below(100);
                if let Ok(mut slot) = end.reserve(length, Duration::ZERO) {
                    assert!(is_within(slot.as_mut_ptr(), length));
                    slot.write(0, &input.bytes(length)).and_then(|()| slot.commit(length)).unwrap();
                }
            }
            (_, Some(end)) => {
                if let Ok(message) = end.peek(Duration::ZERO) {
                    assert!(is_within(message.as_ptr(), message.len()));
                    message.release();
                    has_received = true;
                }
            }
            (_, None) => {}
        }
    }
    has_received
}

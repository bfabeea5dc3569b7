//! Seeded runs of random calls. Each seed runs with every pairing of Rust and C, and all four must
//! give the same results, the same doorbells and the same bytes in memory.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tandem_queue::{LinkNews, Policy, Poller, Queue, Side, Want};

use crate::c_end::CEnd;
use crate::ends::Language::{C, Rust};
use crate::ends::*;

const NOW: Duration = Duration::ZERO;
const RINGS: usize = 512;

/// What must hold while nobody corrupts the memory.
#[derive(Default)]
struct Model {
    /// By sender.
    in_flight: [VecDeque<Vec<u8>>; 2],
    /// By side: the departures that it has yet to hear of.
    departures: [u32; 2],
}

impl Model {
    fn hear_of_departure(&mut self, side: usize) {
        self.departures[side] = self.departures[side].checked_sub(1).expect("nobody has gone");
    }
}

struct Run {
    random: Rng,
    model: Option<Model>,
    ring_size: usize,
    log: Vec<Result<usize, Code>>,
}

impl Run {
    fn send(&mut self, end: &mut dyn End, side: usize) {
        let longest = [8, 40, self.ring_size / 2, self.ring_size][self.random.usize(..4)];
        let mut message = vec![0; self.random.usize(..=longest)];
        self.random.fill(&mut message);
        let result = end.send(&message, NOW);
        self.log.push(result.map(|()| 0));
        let Some(model) = &mut self.model else { return };
        assert_eq!(result == Err(TOO_LARGE), message.len() > self.ring_size - 16);
        match result {
            Ok(()) => model.in_flight[side].push_back(message),
            Err(PEER_GONE) => model.hear_of_departure(side),
            Err(code) => assert!(matches!(code, TIMED_OUT | TOO_LARGE), "{code}"),
        }
    }

    fn receive(&mut self, end: &mut dyn End, side: usize) {
        let mut buffer = vec![0; if self.random.u8(..10) == 0 { 16 } else { self.ring_size }];
        let result = end.receive(&mut buffer, NOW);
        self.log.push(result);
        let Some(model) = &mut self.model else { return };
        let due = &mut model.in_flight[1 - side];
        match result {
            Ok(length) => assert_eq!(due.pop_front().as_deref(), Some(&buffer[..length])),
            Err(TOO_LARGE) => assert!(due[0].len() > buffer.len()),
            Err(PEER_GONE) => {
                assert!(due.is_empty());
                model.hear_of_departure(side);
            }
            Err(code) => assert!(code == TIMED_OUT && due.is_empty(), "{code}"),
        }
    }

    fn call(&mut self, end: &mut dyn End, side: usize) {
        match self.random.u8(..20) {
            ..9 => self.send(end, side),
            9..18 => self.receive(end, side),
            18 => {
                let want = [Want::Message, Want::Room, Want::Either][self.random.usize(..3)];
                self.log.push(Ok(end.arm(want).into()));
            }
            _ => {
                let result = end.drain(NOW);
                assert!(
                    result.is_err() || self.model.iter().all(|it| it.in_flight[side].is_empty())
                );
                self.log.push(result.map(|()| 0));
            }
        }
    }

    /// Mostly words that mean something, in places that do.
    fn corrupt(&mut self, memory: &Memory) {
        let (random, ring_size) = (&mut self.random, u32::try_from(self.ring_size).unwrap());
        let offset = match random.u8(..4) {
            0 => 256 * random.usize(..2) + [0, 4, 8, 12, 16, 20, 128, 128, 128][random.usize(..9)],
            _ => RINGS + 8 * random.usize(..self.ring_size / 4),
        };
        let near =
            [random.u32(..ring_size) & !7, ring_size - 16 + random.u32(..32)][random.usize(..2)];
        let words = [0, 1, near, near | 1 << 31, u32::MAX - random.u32(..16), random.u32(..)];
        memory.poke(offset, words[random.usize(..words.len())]);
    }
}

type Outcome = (Vec<Result<usize, Code>>, Vec<u8>, [u64; 2]);

fn play(seed: u64, languages: [Language; 2], is_hostile: bool) -> Outcome {
    FAKE_CLOCK.set(Some(0));
    let mut random = Rng::with_seed(seed);
    let memory = Memory::new(640 + 8 * random.usize(..[1, 64, 1024][(seed % 3) as usize]));
    let ring_size = (memory.size - RINGS) / 128 * 64;
    let mut run = Run { random, model: (!is_hostile).then(Model::default), ring_size, log: vec![] };
    let (bells, mut ends) = (Bells::pair(), [None, None]);
    for _ in 0..600 {
        let (side, choice) = (run.random.usize(..2), run.random.u8(..100));
        let Some(end) = &mut ends[side] else {
            let opened = languages[side].open(&memory, side, &bells[side]);
            run.log.push(opened.as_ref().map(|_| 0).map_err(|&code| code));
            assert!(opened.is_ok() || is_hostile);
            ends[side] = opened.ok();
            if ends[side].is_none() {
                ends = [None, None];
                languages[side].wipe(&memory);
            }
            continue;
        };
        match choice {
            ..3 => {
                let end = ends[side].take().unwrap();
                if choice > 0 {
                    end.die();
                    let news = [None, Some(LinkNews::Lost), Some(LinkNews::Replaced)];
                    bells[1 - side].own.0.lock().unwrap().news = news[run.random.usize(..3)];
                }
                // The link and the life word may each tell of a death.
                let reports = if choice > 0 { 2 } else { 1 };
                run.model.iter_mut().for_each(|model| model.departures[1 - side] += reports);
            }
            3..10 => end.batch(&mut |end| (0..5).for_each(|_| run.call(end, side))),
            10..30 if is_hostile => run.corrupt(&memory),
            _ => run.call(&mut **end, side),
        }
    }
    drop(ends);
    (run.log, memory.snapshot(), bells.map(|it| it.own.0.lock().unwrap().rings))
}

/// Returns how often each error came, with successes at 0.
fn compare(is_hostile: bool) -> [usize; 8] {
    let mut counts = [0; 8];
    for seed in 0..400 {
        let reference = play(seed, [Rust, Rust], is_hostile);
        for languages in [[Rust, C], [C, Rust], [C, C]] {
            assert!(play(seed, languages, is_hostile) == reference, "seed {seed}, {languages:?}");
        }
        for result in reference.0 {
            counts[result.err().map_or(0, |code| code.unsigned_abs() as usize)] += 1;
        }
    }
    counts
}

#[test]
fn rust_and_c_deliver_each_message_once_and_in_order_through_closes_and_deaths() {
    let [passed, timed_out, gone, ..] = compare(false);
    assert!(passed > 50_000 && timed_out > 5000 && gone > 500, "{passed} {timed_out} {gone}");
}

#[test]
fn rust_and_c_give_the_same_errors_on_corrupted_memory_and_stay_within_it() {
    let [passed, _, _, corrupt, version, size, ..] = compare(true);
    assert!(passed > 50_000 && corrupt > 5000 && version > 0 && size > 0, "{passed} {corrupt}");
}

/// These bytes are version 1. Firmware in the field depends on them.
#[test]
fn the_layout_is_as_documented() {
    for language in [Rust, C] {
        let (memory, [zero, one]) = (Memory::new(1024), Bells::pair());
        let mut sender = language.open(&memory, 1, &one).unwrap();
        let mut receiver = language.open(&memory, 0, &zero).unwrap();
        assert!(receiver.arm(Want::Message));
        for length in [200, 3] {
            sender.send(&vec![0xab; length], NOW).unwrap();
            receiver.receive(&mut [0; 256], NOW).unwrap();
        }
        sender.send(&[0xcd; 30], NOW).unwrap();
        drop(sender);
        let bytes = memory.snapshot();
        let word = |offset: usize| u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap());
        assert_eq!([&bytes[..4], &bytes[256..260]], [b"TDMQ"; 2]);
        assert_eq!([4, 8, 12, 16, 20, 128].map(word), [1, 256, 1, 1, 0, 224]);
        assert_eq!([260, 264, 268, 272, 276, 384].map(word), [1, 256, 2, 0, 0, 0]);
        let ring = [0, 8, 40, 208, 224].map(|offset| word(768 + offset));
        assert_eq!(ring, [0x8000_001e, 0xcdcd_cdcd, 0, 0x8000_0003, 1]);
    }
}

#[test]
fn memory_of_another_kind_is_refused_and_left_as_it_is() {
    for language in [Rust, C] {
        let [zero, one] = Bells::pair();
        assert_eq!(language.open(&Memory::new(632), 0, &zero).err(), Some(BAD_REGION));
        assert_eq!(language.open(&Memory::new(644), 0, &zero).err(), Some(BAD_REGION));
        for (offset, code) in [(0, CORRUPT), (4, VERSION_DIFFERS), (8, SIZE_DIFFERS)] {
            let memory = Memory::new(4096);
            let _first = language.open(&memory, 0, &zero).unwrap();
            memory.poke(offset, 2);
            let before = memory.snapshot();
            assert_eq!(language.open(&memory, 1, &one).err(), Some(code));
            assert_eq!(memory.snapshot(), before);
        }
    }
}

#[test]
fn a_sleeper_gets_one_doorbell_and_a_batch_shows_at_its_end() {
    for language in [Rust, C] {
        let (memory, [zero, one]) = (Memory::new(4096), Bells::pair());
        let mut sender = language.open(&memory, 0, &zero).unwrap();
        let mut receiver = language.open(&memory, 1, &one).unwrap();
        let rings = || std::mem::take(&mut one.own.0.lock().unwrap().rings);
        assert!(receiver.arm(Want::Message) && rings() == 1);
        sender.batch(&mut |sender| {
            (0..3).for_each(|_| sender.send(b"x", NOW).unwrap());
            assert_eq!((receiver.receive(&mut [0], NOW), rings()), (Err(TIMED_OUT), 0));
        });
        sender.send(b"y", NOW).unwrap();
        assert_eq!((receiver.receive(&mut [0], NOW), rings()), (Ok(1), 1));
    }
}

#[test]
fn a_poller_takes_the_queues_in_turn() {
    let (backlogs, expected) = ([5, 1, 0, 3], [0, 1, 3, 0, 3, 0, 3, 0, 0]);
    let filled = || {
        backlogs.map(|backlog| {
            let (memory, [zero, one]) = (Memory::new(1024), Bells::pair());
            let mut sender = C.open(&memory, 0, &zero).unwrap();
            (0..backlog).for_each(|_| sender.send(b"x", NOW).unwrap());
            (memory, one)
        })
    };
    let channels = filled();
    let ends = channels.each_ref().map(|(it, bells)| CEnd::open(it, 1, bells.clone()).unwrap());
    assert_eq!(CEnd::serve(&ends, 9), expected);

    let (channels, mut poller) = (filled(), Poller::new(Policy::default()));
    let mut queues = channels
        .each_ref()
        .map(|(it, bells)| Queue::open(it.region().unwrap(), Side::One, bells.clone()).unwrap());
    for due in expected {
        let index = poller.next(&mut queues, NOW).unwrap();
        assert_eq!(i32::try_from(index), Ok(due));
        queues[index].peek(NOW).unwrap().release();
    }
    assert_eq!(poller.next(&mut queues, NOW), Err(tandem_queue::Error::TimedOut));
}

#[test]
fn both_have_the_same_defaults() {
    assert_eq!(CEnd::default_policy(), Policy::default());
}

//! Uses loom to try every interleaving and stale read while one end goes to sleep and the other
//! gives it work.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread::JoinHandle;

use crate::end::End;
use crate::error::Error;
use crate::format::MIN_REGION_SIZE;
use crate::layout::Side;
use crate::memory::Memory;
use crate::pace::{Pace, Policy};
use crate::platform::{LinkNews, Platform};

/// The ordering guarantee to remove from one end, to show that the protocol needs it.
#[derive(Clone, Copy, PartialEq)]
enum Without {
    Nothing,
    Barrier,
    Release,
}

struct Words(Arc<Vec<AtomicU32>>, Without);

impl Memory for Words {
    fn size(&self) -> usize {
        4 * self.0.len()
    }

    fn load(&self, offset: u32, order: Ordering) -> u32 {
        self.0[offset as usize / 4].load(order)
    }

    fn store(&self, offset: u32, value: u32, order: Ordering) {
        let order = if self.1 == Without::Release { Relaxed } else { order };
        self.0[offset as usize / 4].store(value, order);
    }

    fn barrier(&self) {
        if self.1 != Without::Barrier {
            loom::sync::atomic::fence(SeqCst);
        }
    }
}

struct Doorbells {
    own: Arc<AtomicBool>,
    peer: Arc<AtomicBool>,
    /// `sleep` joins this thread, so that a lost wake-up fails an assertion and does not deadlock.
    peer_thread: RefCell<Option<JoinHandle<()>>>,
}

thread_local!(static CLOCK: Cell<u64> = const { Cell::new(0) });

impl Platform for Doorbells {
    fn now() -> u64 {
        CLOCK.replace(CLOCK.get() + 1)
    }

    fn ring(&mut self) {
        self.peer.swap(true, AcqRel);
    }

    fn collect(&mut self) -> LinkNews {
        self.own.swap(false, AcqRel);
        LinkNews::Quiet
    }

    fn sleep<'a>(mut channels: impl Iterator<Item = &'a Self>, _deadline: u64) {
        let doorbells = channels.next().unwrap();
        if !doorbells.own.load(Acquire) {
            doorbells.peer_thread.take().map(JoinHandle::join);
            assert!(doorbells.own.load(Acquire), "a wake-up was lost");
        }
    }
}

type ModelEnd = End<Words, Doorbells>;

/// Runs `prepare`, and then `peer` and `sleeper` concurrently.
fn model(
    without: [Without; 2],
    prepare: fn(&mut ModelEnd, &mut ModelEnd),
    sleeper: fn(&mut ModelEnd),
    peer: fn(&mut Option<ModelEnd>),
) {
    loom::model(move || {
        CLOCK.set(0);
        let words = Arc::new(Vec::from_iter((0..MIN_REGION_SIZE / 4).map(|_| AtomicU32::new(0))));
        let doorbells = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let [mut ours, mut theirs] = [Side::Zero, Side::One].map(|side| {
            let [own, peer] = [side as usize, 1 - side as usize].map(|it| doorbells[it].clone());
            let memory = Words(words.clone(), without[side as usize]);
            End::open(memory, side, Doorbells { own, peer, peer_thread: None.into() }).unwrap()
        });
        prepare(&mut ours, &mut theirs);
        doorbells[0].store(false, Release);
        // Dropping an end rings the doorbell, which would hide a lost wake-up. So an end is dropped
        // only where a test asks for it.
        let mut theirs = std::mem::ManuallyDrop::new(Some(theirs));
        let mut ours = std::mem::ManuallyDrop::new(ours);
        ours.platform.peer_thread.replace(Some(loom::thread::spawn(move || peer(&mut theirs))));
        sleeper(&mut ours);
    });
}

fn send(end: &mut ModelEnd, word: u32, length: u32) {
    end.await_room(length, &mut Pace::new(Policy::Interrupts), u64::MAX).unwrap();
    end.memory.store(end.producer.payload(), word, Relaxed);
    end.commit(length);
}

fn receive(end: &mut ModelEnd, pace: &mut Pace) -> Result<u32, Error> {
    let length = end.await_message(pace, u64::MAX)?;
    let word = end.memory.load(end.consumer.payload(), Relaxed);
    end.release(length);
    Ok(word)
}

fn sleep_for_messages(without: [Without; 2]) {
    let sleeper = |end: &mut ModelEnd| {
        let pace = &mut Pace::new(Policy::Interrupts);
        assert_eq!([receive(end, pace), receive(end, pace)], [Ok(7), Ok(8)], "a stale payload");
    };
    let peer = |end: &mut Option<ModelEnd>| (7..9).for_each(|n| send(end.as_mut().unwrap(), n, 4));
    model(without, |_, _| {}, sleeper, peer);
}

/// The second message has to wrap, and then wait for the first one to be released.
fn sleep_for_room(without: [Without; 2]) {
    let peer = |end: &mut Option<ModelEnd>| {
        assert_eq!(receive(end.as_mut().unwrap(), &mut Pace::new(Policy::Interrupts)), Ok(7));
    };
    model(without, |ours, _| send(ours, 7, 40), |end| send(end, 8, 8), peer);
}

#[test]
fn no_message_is_slept_through() {
    sleep_for_messages([Without::Nothing; 2]);
}

#[test]
fn no_room_is_slept_through() {
    sleep_for_room([Without::Nothing; 2]);
}

#[test]
fn no_message_is_lost_when_polling_turns_into_sleeping() {
    let sleeper = |end: &mut ModelEnd| {
        // The clock advances at each reading, so the end polls for one round and then sleeps.
        let poll_stop_idle = Duration::from_nanos(1);
        let pace = &mut Pace::new(Policy::Adaptive { poll_start_rate: 0, poll_stop_idle });
        pace.note(0, 8);
        assert!(pace.should_poll(0));
        assert_eq!(receive(end, pace), Ok(7));
    };
    model([Without::Nothing; 2], |_, _| {}, sleeper, |end| send(end.as_mut().unwrap(), 7, 4));
}

#[test]
fn a_close_wakes_the_sleeper_after_the_last_message() {
    let sleeper = |end: &mut ModelEnd| {
        let pace = &mut Pace::new(Policy::Interrupts);
        assert_eq!([receive(end, pace), receive(end, pace)], [Ok(7), Err(Error::PeerGone)]);
    };
    model([Without::Nothing; 2], |_, _| {}, sleeper, |end| send(&mut end.take().unwrap(), 7, 4));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn without_the_sleepers_barrier_a_message_is_slept_through() {
    sleep_for_messages([Without::Barrier, Without::Nothing]);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn without_the_senders_barrier_a_message_is_slept_through() {
    sleep_for_messages([Without::Nothing, Without::Barrier]);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn without_the_receivers_barrier_room_is_slept_through() {
    sleep_for_room([Without::Nothing, Without::Barrier]);
}

#[test]
#[should_panic = "a stale payload"]
fn without_release_stores_a_message_comes_before_its_bytes() {
    sleep_for_messages([Without::Nothing, Without::Release]);
}

//! Either implementation behind one trait, on memory with a guard page at each end.

use std::ptr::NonNull;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use tandem_queue::{Error, LinkNews, Platform, Policy, Queue, Region, Side, Want};

use crate::PATIENCE;
use crate::c_end::CEnd;

const PAGE: usize = 4096;

pub struct Memory {
    mapping: NonNull<std::ffi::c_void>,
    pub size: usize,
}

// SAFETY: it is shared memory, reached only through pointers.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(size: usize) -> Self {
        let usable = size.next_multiple_of(PAGE);
        let length = (usable + 2 * PAGE).try_into().unwrap();
        // SAFETY: a fresh mapping, and a range within it.
        unsafe {
            let mapping =
                mmap_anonymous(None, length, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE).unwrap();
            let open = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            mprotect(mapping.byte_add(PAGE), usable, open).unwrap();
            Self { mapping, size }
        }
    }

    /// The memory ends at the second guard page.
    pub fn start(&self) -> *mut u8 {
        let offset = PAGE + self.size.next_multiple_of(PAGE) - self.size;
        self.mapping.as_ptr().cast::<u8>().wrapping_add(offset)
    }

    pub fn region(&self) -> Result<Region, Error> {
        // SAFETY: each test drops its ends before their memory.
        unsafe { Region::new(self.start(), self.size) }
    }

    pub fn poke(&self, offset: usize, word: u32) {
        assert!(offset + 4 <= self.size);
        // SAFETY: within the memory.
        unsafe { self.start().add(offset).cast::<u32>().write_unaligned(word) }
    }

    /// While no other thread uses it.
    pub fn snapshot(&self) -> Vec<u8> {
        // SAFETY: the whole memory, which nobody writes meanwhile.
        unsafe { std::slice::from_raw_parts(self.start(), self.size).to_vec() }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the mapping that `new` made.
        unsafe { munmap(self.mapping, self.size.next_multiple_of(PAGE) + 2 * PAGE).unwrap() }
    }
}

#[derive(Default)]
pub struct BellState {
    pub is_rung: bool,
    pub news: Option<LinkNews>,
    pub rings: u64,
    pub sleeps: u64,
}

#[derive(Default)]
pub struct Bell(pub Mutex<BellState>, Condvar);

#[derive(Clone)]
pub struct Bells {
    pub own: Arc<Bell>,
    peer: Arc<Bell>,
}

impl Bells {
    pub fn pair() -> [Self; 2] {
        let [zero, one] = [(); 2].map(|()| Arc::<Bell>::default());
        [Self { own: zero.clone(), peer: one.clone() }, Self { own: one, peer: zero }]
    }
}

thread_local! {
    /// Makes the clock of this thread jump a second at each look, so that runs repeat exactly.
    pub static FAKE_CLOCK: std::cell::Cell<Option<u64>> = const { std::cell::Cell::new(None) };
}

impl Platform for Bells {
    fn now() -> u64 {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        FAKE_CLOCK.set(FAKE_CLOCK.get().map(|now| now + 1_000_000_000));
        FAKE_CLOCK.get().unwrap_or_else(|| EPOCH.elapsed().as_nanos().try_into().unwrap())
    }

    fn ring(&mut self) {
        let mut state = self.peer.0.lock().unwrap();
        (state.is_rung, state.rings) = (true, state.rings + 1);
        self.peer.1.notify_one();
    }

    fn collect(&mut self) -> LinkNews {
        let mut state = self.own.0.lock().unwrap();
        state.is_rung = false;
        state.news.take().unwrap_or(LinkNews::Quiet)
    }

    fn sleep<'a>(mut channels: impl Iterator<Item = &'a Self>, _deadline: u64) {
        let Bell(state, changed) = &*channels.next().unwrap().own;
        let mut state = state.lock().unwrap();
        state.sleeps += 1;
        let (_state, waited) =
            changed.wait_timeout_while(state, PATIENCE, |it| !it.is_rung).unwrap();
        assert!(!waited.timed_out(), "a wake-up was lost");
    }
}

/// An error as C numbers it.
pub type Code = i32;
pub const TIMED_OUT: Code = -1;
pub const PEER_GONE: Code = -2;
pub const CORRUPT: Code = -3;
pub const VERSION_DIFFERS: Code = -4;
pub const SIZE_DIFFERS: Code = -5;
pub const BAD_REGION: Code = -6;
pub const TOO_LARGE: Code = -7;

fn code(error: Error) -> Code {
    match error {
        Error::TimedOut => TIMED_OUT,
        Error::PeerGone => PEER_GONE,
        Error::Corrupt(_) => CORRUPT,
        Error::Version(_) => VERSION_DIFFERS,
        Error::SizeDiffers { .. } => SIZE_DIFFERS,
        Error::BadRegion => BAD_REGION,
        Error::TooLarge { .. } => TOO_LARGE,
        _ => panic!("{error}"),
    }
}

/// Dropping it closes the queue.
pub trait End: Send {
    fn set_policy(&mut self, policy: Policy);
    fn send(&mut self, message: &[u8], timeout: Duration) -> Result<(), Code>;
    fn receive(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<usize, Code>;
    fn drain(&mut self, timeout: Duration) -> Result<(), Code>;
    fn batch(&mut self, work: &mut dyn FnMut(&mut dyn End));
    fn arm(&mut self, want: Want) -> bool;
    /// Goes without closing.
    fn die(self: Box<Self>);
}

#[derive(Clone, Copy, Debug)]
pub enum Language {
    Rust,
    C,
}

impl Language {
    pub fn open(self, memory: &Memory, side: usize, bells: &Bells) -> Result<Box<dyn End>, Code> {
        Ok(match self {
            Self::C => Box::new(CEnd::open(memory, side, bells.clone())?),
            Self::Rust => {
                let open =
                    |region| Queue::open(region, [Side::Zero, Side::One][side], bells.clone());
                Box::new(memory.region().and_then(open).map_err(code)?)
            }
        })
    }

    pub fn wipe(self, memory: &Memory) {
        match self {
            Self::C => CEnd::wipe(memory),
            Self::Rust => memory.region().unwrap().wipe(),
        }
    }
}

impl End for Queue<Bells> {
    fn set_policy(&mut self, policy: Policy) {
        self.set_policy(policy);
    }

    fn send(&mut self, message: &[u8], timeout: Duration) -> Result<(), Code> {
        self.send(message, timeout).map_err(code)
    }

    fn receive(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<usize, Code> {
        self.receive(buffer, timeout).map(|message| message.len()).map_err(code)
    }

    fn drain(&mut self, timeout: Duration) -> Result<(), Code> {
        self.drain(timeout).map_err(code)
    }

    fn batch(&mut self, work: &mut dyn FnMut(&mut dyn End)) {
        self.batch(|queue| work(queue));
    }

    fn arm(&mut self, want: Want) -> bool {
        self.arm(want)
    }

    fn die(self: Box<Self>) {
        std::mem::forget(*self);
    }
}

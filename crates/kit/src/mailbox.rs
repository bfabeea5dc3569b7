//! The guest's first mailbox, in any mode.

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::{Ordering, compiler_fence};
use core::time::Duration;

use crate::interrupts;
use crate::pci::Function;
use crate::verdict::fail;

const CFG: usize = 0x00;
const ISTATUS: usize = 0x04;
const IEN: usize = 0x08;
const LINK: usize = 0x0c;
const TXDONE: usize = 0x10;
const REMOTE_ROLE: usize = 0x200;
const WORD_PAGE: usize = 0x1000;
const FIRST_VECTOR: u8 = 0x40;

/// A channel is 0 to 7; any other panics.
pub struct Mailbox {
    registers: usize,
    doorbells: usize,
    /// An older Tandem has only the DATA registers, which exit to the VMM.
    has_word_page: bool,
    memory: (usize, usize),
    config: u32,
    /// In mode `simple`, one read of TXDONE consumes the events of all channels.
    taken: Cell<u32>,
}

impl Mailbox {
    /// Fails the guest if it has no mailbox.
    pub fn open() -> Self {
        let Some(pci) = Function::find(0x1af4, 0x1111) else { fail("this guest has no mailbox") };
        let size = pci.bar_size(2);
        if !(1..=256 << 20).contains(&size) {
            fail("the kit reaches at most 256 MiB of shared memory");
        }
        let has_word_page = pci.bar_size(5) > WORD_PAGE;
        pci.enable();
        let (registers, doorbells, memory) = (pci.bar(0), pci.bar(5), (pci.bar(2), size));
        let mut mailbox =
            Self { registers, doorbells, has_word_page, memory, config: 0, taken: Cell::new(0) };
        mailbox.config = mailbox.read(CFG);
        for vector in 0..if mailbox.shares_vector() { 1 } else { 17 } {
            pci.route(vector, FIRST_VECTOR + vector);
        }
        write(registers + IEN, 1 << 31 | 0xff);
        mailbox
    }

    /// 0 or 1.
    pub fn side(&self) -> u8 {
        self.config.to_le_bytes()[2] & 1
    }

    /// Whether the other end is there.
    pub fn has_peer(&self) -> bool {
        self.read(LINK) & 1 != 0
    }

    /// Whether Linux has loaded this firmware as a remote processor. Then the memory is its RAM too.
    pub fn is_remote(&self) -> bool {
        self.read(REMOTE_ROLE) == 2
    }

    /// The shared memory, which the other end may change at any time.
    pub fn memory(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(
            ptr::with_exposed_provenance_mut(self.memory.0),
            self.memory.1,
        )
    }

    /// Stores `word` and signals DATA. A channel holds one word, so wait until it is taken.
    pub fn send(&self, channel: u8, word: u32) {
        if self.has_word_page {
            write(self.word(self.side(), channel), word);
            self.ring(channel);
        } else {
            write(self.registers + data(channel), word);
        }
    }

    /// Signals DATA without a word.
    pub fn ring(&self, channel: u8) {
        write(self.doorbells + 8 * usize::from(checked(channel)), 1);
    }

    /// Waits for DATA, reads the word and signals TX_DONE.
    pub fn receive(&self, channel: u8, timeout: Duration) -> Option<u32> {
        let vector = FIRST_VECTOR + 2 * checked(channel);
        let has_come = || match self.shares_vector() {
            true => self.read(ISTATUS) >> channel & 1 != 0,
            false => interrupts::take(vector),
        };
        interrupts::wait(timeout, || has_come().then(|| self.take_word(channel)))
    }

    /// Waits for TX_DONE, and says whether it came.
    pub fn wait_taken(&self, channel: u8, timeout: Duration) -> bool {
        let has_come = || {
            if !self.shares_vector() {
                return interrupts::take(FIRST_VECTOR + 2 * checked(channel) + 1);
            }
            let (all, bit) = (self.taken.get() | self.read(TXDONE), 1 << checked(channel));
            self.taken.set(all & !bit);
            all & bit != 0
        };
        interrupts::wait(timeout, || has_come().then_some(())).is_some()
    }

    fn take_word(&self, channel: u8) -> u32 {
        if !self.has_word_page {
            return self.read(data(channel));
        }
        let word = read(self.word(self.side() ^ 1, channel));
        write(self.doorbells + 8 * usize::from(channel) + 4, 1);
        word
    }

    fn word(&self, side: u8, channel: u8) -> usize {
        self.doorbells + WORD_PAGE + usize::from(32 * side + 4 * checked(channel))
    }

    /// In mode `simple`, the status registers tell the events apart.
    fn shares_vector(&self) -> bool {
        self.config >> 8 & 3 == 1
    }

    fn read(&self, register: usize) -> u32 {
        read(self.registers + register)
    }
}

fn read(register: usize) -> u32 {
    // SAFETY: each caller names a register of the device, and no Rust value.
    let value = unsafe { ptr::with_exposed_provenance::<u32>(register).read_volatile() };
    compiler_fence(Ordering::Acquire);
    value
}

/// The compiler must finish the stores to shared memory first. The CPU keeps their order.
fn write(register: usize, value: u32) {
    compiler_fence(Ordering::Release);
    // SAFETY: each caller names a register of the device, and no Rust value.
    unsafe { ptr::with_exposed_provenance_mut::<u32>(register).write_volatile(value) }
}

fn checked(channel: u8) -> u8 {
    assert!(channel < 8, "a mailbox has the channels 0 to 7");
    channel
}

fn data(channel: u8) -> usize {
    0x20 + 0x20 * usize::from(checked(channel))
}

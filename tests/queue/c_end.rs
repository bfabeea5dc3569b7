//! Calls c_end.c, and is its platform.

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::time::Duration;

use tandem_queue::{LinkNews, Platform, Policy, Want};

use crate::ends::{Bells, Code, End, Memory};

/// The start of a `struct tq`.
#[repr(C)]
struct Tq {
    context: *mut Bells,
}

#[repr(C)]
struct CPlatform(
    extern "C" fn() -> u64,
    extern "C" fn(&Tq),
    extern "C" fn(&Tq) -> c_int,
    extern "C" fn(&&Tq, usize, u64),
);

#[repr(C)]
struct CPolicy(c_int, u32, u64);

#[expect(improper_ctypes, reason = "C never looks into the context")]
unsafe extern "C" {
    fn c_open(
        q: &mut *mut Tq,
        memory: *mut u8,
        size: usize,
        side: c_uint,
        platform: &'static CPlatform,
        context: *mut c_void,
    ) -> c_int;
    fn c_close(q: *mut Tq, is_orderly: bool);
    fn c_set_policy(q: *mut Tq, kind: c_int, rate: u32, idle: u64);
    fn c_send(q: *mut Tq, message: *const u8, length: usize, timeout: u64) -> c_int;
    fn c_receive(q: *mut Tq, buffer: *mut u8, size: usize, timeout: u64) -> c_long;
    fn c_drain(q: *mut Tq, timeout: u64) -> c_int;
    fn c_set_batching(q: *mut Tq, is_batching: bool);
    fn c_arm(q: *mut Tq, want: c_uint) -> bool;
    fn c_wipe(memory: *mut u8, size: usize) -> c_int;
    fn c_serve(
        queues: *const *mut Tq,
        queue_count: usize,
        order: *mut c_int,
        count: usize,
    ) -> c_int;
    safe fn c_default_policy() -> CPolicy;
}

impl Tq {
    fn bells(&self) -> Bells {
        // SAFETY: the `CEnd` that made this queue owns the context and outlives each call.
        unsafe { (*self.context).clone() }
    }
}

extern "C" fn now() -> u64 {
    Bells::now()
}

extern "C" fn ring(queue: &Tq) {
    queue.bells().ring();
}

extern "C" fn collect(queue: &Tq) -> c_int {
    match queue.bells().collect() {
        LinkNews::Lost => 1,
        LinkNews::Replaced => 2,
        _ => 0,
    }
}

extern "C" fn sleep(first: &&Tq, _count: usize, deadline: u64) {
    Bells::sleep([first.bells()].iter(), deadline);
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn result(code: c_int) -> Result<(), Code> {
    if code == 0 { Ok(()) } else { Err(code) }
}

pub struct CEnd {
    /// Open until the drop, which makes each call below sound.
    queue: *mut Tq,
    is_orderly: bool,
    _bells: Box<Bells>,
}

// SAFETY: a `struct tq` belongs to one thread at a time, whichever that is.
unsafe impl Send for CEnd {}

impl CEnd {
    pub fn open(memory: &Memory, side: usize, bells: Bells) -> Result<Self, Code> {
        static PLATFORM: CPlatform = CPlatform(now, ring, collect, sleep);
        let (mut queue, mut bells) = (std::ptr::null_mut(), Box::new(bells));
        let (side, context) = (side.try_into().unwrap(), (&raw mut *bells).cast());
        // SAFETY: each test drops its ends before their memory, and the context lives as long as the end.
        result(unsafe {
            c_open(&mut queue, memory.start(), memory.size, side, &PLATFORM, context)
        })?;
        Ok(Self { queue, is_orderly: true, _bells: bells })
    }

    pub fn wipe(memory: &Memory) {
        // SAFETY: that is the memory's size.
        assert_eq!(unsafe { c_wipe(memory.start(), memory.size) }, 0);
    }

    /// Which end a poller takes each of `count` messages from.
    pub fn serve(ends: &[Self], count: usize) -> Vec<c_int> {
        let (queues, mut order) = (Vec::from_iter(ends.iter().map(|it| it.queue)), vec![0; count]);
        // SAFETY: the lengths are those of the two vectors.
        assert_eq!(unsafe { c_serve(queues.as_ptr(), queues.len(), order.as_mut_ptr(), count) }, 0);
        order
    }

    pub fn default_policy() -> Policy {
        let CPolicy(_, poll_start_rate, idle) = c_default_policy();
        Policy::Adaptive { poll_start_rate, poll_stop_idle: Duration::from_nanos(idle) }
    }
}

impl End for CEnd {
    fn set_policy(&mut self, policy: Policy) {
        let (kind, rate, idle) = match policy {
            Policy::Adaptive { poll_start_rate, poll_stop_idle } => {
                (0, poll_start_rate, nanoseconds(poll_stop_idle))
            }
            Policy::Interrupts => (1, 0, 0),
            _ => (2, 0, 0),
        };
        // SAFETY: the queue is open.
        unsafe { c_set_policy(self.queue, kind, rate, idle) }
    }

    fn send(&mut self, message: &[u8], timeout: Duration) -> Result<(), Code> {
        // SAFETY: the queue is open, and the length is the slice's.
        result(unsafe { c_send(self.queue, message.as_ptr(), message.len(), nanoseconds(timeout)) })
    }

    fn receive(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<usize, Code> {
        let (start, timeout) = (buffer.as_mut_ptr(), nanoseconds(timeout));
        // SAFETY: the queue is open, and the size is the slice's.
        let length = unsafe { c_receive(self.queue, start, buffer.len(), timeout) };
        length.try_into().map_err(|_| length.try_into().unwrap())
    }

    fn drain(&mut self, timeout: Duration) -> Result<(), Code> {
        // SAFETY: the queue is open.
        result(unsafe { c_drain(self.queue, nanoseconds(timeout)) })
    }

    fn batch(&mut self, work: &mut dyn FnMut(&mut dyn End)) {
        // SAFETY: the queue is open.
        unsafe { c_set_batching(self.queue, true) };
        work(self);
        // SAFETY: it still is.
        unsafe { c_set_batching(self.queue, false) };
    }

    fn arm(&mut self, want: Want) -> bool {
        // SAFETY: the queue is open.
        unsafe { c_arm(self.queue, want as c_uint + 1) }
    }

    fn die(mut self: Box<Self>) {
        self.is_orderly = false;
    }
}

impl Drop for CEnd {
    fn drop(&mut self) {
        // SAFETY: the queue is open, and is not used again.
        unsafe { c_close(self.queue, self.is_orderly) }
    }
}

//! Every public item of the released crate `tandem_queue`, and a queue that it left in memory.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use tandem_queue::{
    Error, LinkNews, Message, Pace, Platform, Policy, Poller, Queue, Region, Side, Slot, VERSION,
    Want,
};

use crate::signatures::{functions, traits, variants};

const _: u32 = VERSION;
const _: () = assert!(VERSION == 1);

const _: unsafe fn(*mut u8, usize) -> Result<Region, Error> = Region::new;
functions!(Region {
    fn channel(it: Region, channel: usize) -> Result<Region, Error>;
    fn wipe(it: &Region);
});

functions!(Queue<P> {
    fn open[P: Platform](region: Region, side: Side, platform: P) -> Result<Queue<P>, Error>;
    fn set_policy[P: Platform](it: &mut Queue<P>, policy: Policy);
    fn largest_message[P: Platform](it: &Queue<P>) -> usize;
    fn platform[P: Platform](it: &Queue<P>) -> &P;
    fn reserve[P: Platform](it: &mut Queue<P>, length: usize, timeout: Duration) -> Result<Slot<'_, P>, Error>;
    fn drain[P: Platform](it: &mut Queue<P>, timeout: Duration) -> Result<(), Error>;
    fn peek[P: Platform](it: &mut Queue<P>, timeout: Duration) -> Result<Message<'_, P>, Error>;
    fn send[P: Platform](it: &mut Queue<P>, message: &[u8], timeout: Duration) -> Result<(), Error>;
    fn receive['b, P: Platform](
        it: &mut Queue<P>, buffer: &'b mut [u8], timeout: Duration
    ) -> Result<&'b mut [u8], Error>;
    fn batch[P: Platform, T](it: &mut Queue<P>, work: impl FnOnce(&mut Queue<P>) -> T) -> T;
    fn arm[P: Platform](it: &mut Queue<P>, want: Want) -> bool;
});

functions!(Slot<P> {
    fn as_mut_ptr[P: Platform](it: &mut Slot<'_, P>) -> *mut u8;
    fn write[P: Platform](it: &mut Slot<'_, P>, offset: usize, bytes: &[u8]) -> Result<(), Error>;
    fn commit[P: Platform](it: Slot<'_, P>, length: usize) -> Result<(), Error>;
});

functions!(Message<P> {
    fn len[P: Platform](it: &Message<'_, P>) -> usize;
    fn is_empty[P: Platform](it: &Message<'_, P>) -> bool;
    fn as_ptr[P: Platform](it: &Message<'_, P>) -> *const u8;
    fn read[P: Platform](it: &Message<'_, P>, offset: usize, into: &mut [u8]) -> Result<(), Error>;
    fn release[P: Platform](it: Message<'_, P>);
});

functions!(Poller {
    fn new(policy: Policy) -> Poller;
    fn next[P: Platform](it: &mut Poller, queues: &mut [Queue<P>], timeout: Duration) -> Result<usize, Error>;
});

functions!(Pace {
    fn new(policy: Policy) -> Pace;
    fn note(it: &mut Pace, now: u64, events: u64);
    fn should_poll(it: &mut Pace, now: u64) -> bool;
});

variants!(Error {
    TimedOut,
    PeerGone,
    Corrupt(&'static str),
    Version(u32),
    SizeDiffers { ours: u32, theirs: u32 },
    BadRegion,
    TooLarge { length: usize, room: usize },
});
variants!(Policy { Interrupts, Polling, Adaptive { poll_start_rate: u32, poll_stop_idle: Duration } });
variants!(LinkNews { Quiet, Lost, Replaced });
variants!(Want { Message, Room, Either });
// `Side` is exhaustive, so a third would break a program's `match`.
const _: fn(Side) = |(Side::Zero | Side::One)| {};

traits!([Error, LinkNews, Policy, Side, Want]: Copy + Eq);
traits!([Error, LinkNews, Pace, Policy, Poller, Side, Want]:
    Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
traits!([Region, Queue<NoPeer>]: Debug + Send + Unpin + UnwindSafe + RefUnwindSafe + 'static);
traits!([Slot<NoPeer>, Message<NoPeer>]: Send + Unpin + RefUnwindSafe);
traits!([Error]: std::error::Error);
traits!([Policy]: Default);

/// It has the released methods and no others, so a new one without a default fails to compile.
struct NoPeer;

impl Platform for NoPeer {
    fn now() -> u64 {
        0
    }

    fn ring(&mut self) {}

    fn collect(&mut self) -> LinkNews {
        LinkNews::Quiet
    }

    fn sleep<'a>(_channels: impl Iterator<Item = &'a Self>, _deadline: u64)
    where
        Self: 'a,
    {
        unreachable!("every timeout here is zero");
    }
}

#[test]
fn the_default_policy_is_the_same() {
    let poll_stop_idle = Duration::from_micros(500);
    assert_eq!(Policy::default(), Policy::Adaptive { poll_start_rate: 5000, poll_stop_idle });
}

/// stored/queue.mem is a shared memory of 8 KiB. The released crate used channel 3 until side 0's
/// ring had wrapped, and closed both ends with these messages unread. headers.c reads them too.
#[test]
fn a_stored_queue_opens_and_gives_its_messages() {
    let for_side_one: &[&[u8]] = &[b"before the wrap", &[0xa5; 100], b"", b"after the wrap"];
    let for_side_zero: &[&[u8]] = &[b"an answer"];
    for (side, messages) in [(Side::One, for_side_one), (Side::Zero, for_side_zero)] {
        let bytes = include_bytes!("stored/queue.mem");
        // As words, for their alignment.
        let mut memory =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)));
        // SAFETY: `memory` outlives the queue, and nothing else touches it meanwhile.
        let region = unsafe { Region::new(memory.as_mut_ptr().cast(), bytes.len()) }.unwrap();
        let mut queue = Queue::open(region.channel(3).unwrap(), side, NoPeer).unwrap();
        for message in messages {
            assert_eq!(queue.receive(&mut [0; 256], Duration::ZERO).unwrap(), *message);
        }
        assert_eq!(queue.receive(&mut [0; 256], Duration::ZERO), Err(Error::TimedOut));
    }
}

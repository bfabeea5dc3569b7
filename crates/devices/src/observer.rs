//! Hooks for watching what a guest does on a link, as the trace and the checker do, and for
//! disturbing it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tandem_link::Event;

/// What travels on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// One of a mailbox's events.
    Event(Event),
    /// A doorbell for this vector of an ivshmem device.
    Vector(usize),
}

impl Source {
    /// Its place among its device's sources.
    pub(crate) fn index(self) -> usize {
        match self {
            Self::Event(event) => event.index(),
            Self::Vector(vector) => vector,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Event(Event::Data(channel)) => write!(f, "DATA on channel {channel}"),
            Self::Event(Event::TxDone(channel)) => write!(f, "TX_DONE on channel {channel}"),
            Self::Vector(vector) => write!(f, "the doorbell of vector {vector}"),
        }
    }
}

/// Something that happens at one end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The guest signalled its peer on a mailbox.
    Signal {
        /// What it signalled.
        event: Event,
        /// The word that it wrote to DATA or read from there, if it used that register.
        word: Option<u32>,
    },
    /// The guest wrote ivshmem's doorbell.
    Ring {
        /// The ID that it named.
        peer: u16,
        /// The vector that it named.
        vector: u16,
        /// Whether that peer is there and has that vector.
        is_heard: bool,
    },
    /// A signal arrived while its interrupt was disabled or masked, so it is held.
    Hold(Source),
    /// The guest is interrupted for a signal.
    Deliver(Source),
    /// The guest took a held signal from a register, with no interrupt.
    Poll(Source),
    /// The guest has changed its masks. Each set has a bit for each event number or vector.
    Masks {
        /// Those that can interrupt now, and could not before.
        unmasked: u64,
        /// The reverse.
        masked: u64,
    },
    /// A peer attached or left. Only ivshmem's have an ID.
    Peer {
        /// Its ID.
        id: Option<u16>,
        /// Whether it is there now.
        is_attached: bool,
    },
    /// The guest made an access that the device does not define.
    BadAccess(Access),
}

/// An access to a BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The BAR's number.
    pub bar: usize,
    /// Where in the BAR.
    pub offset: u64,
    /// In bytes.
    pub width: usize,
    /// False for a read.
    pub is_write: bool,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { bar, offset, width, is_write } = self;
        let verb = if *is_write { "write" } else { "read" };
        write!(f, "a {width}-byte {verb} at {offset:#x} in BAR {bar}")
    }
}

/// Called with each step before it takes effect. It runs under the device's lock, so it must not
/// block.
pub type Observer = Arc<dyn Fn(Step) + Send + Sync>;

/// What a fault does to a signal that has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It never arrives.
    Drop,
    /// It waits, for this time at most.
    Hold(Until, Duration),
    /// It arrives, and after this time so does one that nobody has sent.
    Invent(Source, Duration),
}

/// What a held signal waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Its time alone.
    Time,
    /// Its time, and the later signals of its source wait with it.
    WithholdEnds,
    /// The next signal of its source, with which it merges.
    NextOfSource,
    /// A signal of another source.
    Overtaken,
}

/// Called once for each signal that comes, before an observer hears of it. It runs under the
/// device's lock too.
pub type Disturber = Arc<dyn Fn(Source) -> Vec<Effect> + Send + Sync>;

/// Who watches a device. If anyone does, all events go through the VMM, because ioeventfds and
/// irqfds would bypass them.
#[derive(Clone, Default)]
pub struct Observers {
    /// Is told of each step.
    pub observer: Option<Observer>,
    /// Decides what becomes of each signal.
    pub disturber: Option<Disturber>,
}

impl Observers {
    pub(crate) fn is_empty(&self) -> bool {
        self.observer.is_none() && self.disturber.is_none()
    }

    pub(crate) fn notify(&self, step: Step) {
        self.observer.iter().for_each(|observer| observer(step));
    }

    pub(crate) fn bad_access(&self, bar: usize, offset: u64, data: &[u8], is_write: bool) {
        self.notify(Step::BadAccess(Access { bar, offset, width: data.len(), is_write }));
    }
}

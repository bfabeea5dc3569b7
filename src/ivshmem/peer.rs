//! An ivshmem peer in the host process, which lets a test stand in for a guest.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_link::JoinDeadline;
use tandem_link::ivshmem::Connection;
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind, Side};

use super::Ivshmem;
use crate::link::check_range;
use crate::queue::{self, OpenQueues, PeerEnd, Queue, QueueLink};
use crate::stop::{deadline_after, has_passed};

/// How long to wait for a peer's remaining vectors. The protocol does not say how many there are,
/// so a peer counts as present from its first.
const VECTOR_TIMEOUT: Duration = Duration::from_secs(2);

/// Something that [`IvshmemPeer::next`] has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IvshmemActivity {
    /// This vector was rung. The protocol does not say by whom.
    Vector(u16),
    /// The peer with this ID has joined.
    Joined(u16),
    /// The peer with this ID has left.
    Left(u16),
}

#[derive(Default)]
struct PeerState {
    own_vectors: Vec<Arc<EventFlag>>,
    failure: Option<Error>,
    /// The peers that `next` has reported, each with its first vector. A peer that has restarted or
    /// been replaced has the same ID but a different `Arc`.
    reported: BTreeMap<u16, Arc<EventFlag>>,
    /// Where `next` looks first, so that a busy vector starves no other.
    turn: usize,
}

/// An ivshmem peer that a test drives from the host, as [`HostPeer`](crate::HostPeer) is on a
/// mailbox link. Dropping it disconnects from the server.
pub struct IvshmemPeer {
    client: Connection,
    state: Arc<Mutex<PeerState>>,
    has_changed: Arc<EventFlag>,
    queues: Arc<OpenQueues>,
}

impl IvshmemPeer {
    /// Joins the server, and learns of the peers that are there. The mode does not matter here.
    pub fn join(server: &Ivshmem) -> Result<Self, Error> {
        let has_changed = Arc::new(EventFlag::new()?);
        let client = server.join(JoinDeadline::new(None, &[]));
        let client = client.map_err(|error| Error::from(error).about(&server.place))?;
        let state = Arc::<Mutex<PeerState>>::default();
        let (id, observer, changed) = (client.id(), state.clone(), has_changed.clone());
        let queues = Arc::<OpenQueues>::default();
        let sleepers = queues.clone();
        client.observe(move |peers| {
            match peers {
                Ok(peers) => {
                    observer.lock().own_vectors = peers.get(&id).cloned().unwrap_or_default()
                }
                Err(error) => {
                    observer.lock().failure = Some(Error::from_cause(ErrorKind::Link, error))
                }
            }
            changed.raise();
            sleepers.wake();
        });
        Ok(Self { client, state, has_changed, queues })
    }

    /// The ID that the server gave this peer.
    pub fn id(&self) -> u16 {
        self.client.id()
    }

    /// The IDs of the other peers.
    pub fn peers(&self) -> Vec<u16> {
        self.client.others()
    }

    /// Whether the server is still there. Without it, the known peers stay and no other can come.
    pub fn has_server(&self) -> bool {
        !self.client.disconnected().is_raised()
    }

    /// Rings a peer's vector. Unlike a guest's doorbell, it fails if there is no such peer, or
    /// after two seconds no such vector.
    pub fn ring(&self, peer: u16, vector: u16) -> Result<(), Error> {
        let missing = || {
            Error::new(ErrorKind::Link, format!("there is no peer {peer} with a vector {vector}"))
        };
        self.doorbell(peer, vector.into()).ok_or_else(missing).map(|signal| signal.raise())
    }

    /// Waits for a ring on any vector or for a change among the peers, and consumes it. Rings that
    /// came since the last call count as one for each vector, and a peer that came and went since
    /// then does not show. One that has restarted shows as leaving and joining. Call it from one thread at a time.
    pub fn next(&self, timeout: Duration) -> Result<IvshmemActivity, Error> {
        let deadline = deadline_after(timeout);
        loop {
            self.has_changed.take();
            let first_vector = |id| Some((id, self.client.doorbell(id, 0)?));
            let present = BTreeMap::from_iter(self.peers().into_iter().filter_map(first_vector));
            let mut state = self.state.lock();
            if let Some(activity) = state.next_activity(&present) {
                return Ok(activity);
            }
            if let Some(error) = &state.failure {
                return Err(error.clone());
            }
            if has_passed(deadline) {
                return Err(Error::timed_out(timeout, "a ring"));
            }
            let vectors = state.own_vectors.clone();
            drop(state);
            EventFlag::wait_for_any(
                vectors.iter().chain([&self.has_changed]).map(|it| &**it),
                deadline,
            );
        }
    }

    /// The size of the shared memory.
    pub fn shm_bytes(&self) -> u64 {
        self.client.memory().size()
    }

    /// Fills `into` from the shared memory at `offset`.
    pub fn read_memory(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        check_range(offset, into.len(), self.shm_bytes())?;
        self.client.memory().file().read_exact_at(into, offset as u64).map_err(unreachable_memory)
    }

    /// Copies `bytes` into the shared memory at `offset`.
    pub fn write_memory(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        check_range(offset, bytes.len(), self.shm_bytes())?;
        self.client.memory().file().write_all_at(bytes, offset as u64).map_err(unreachable_memory)
    }

    /// As [`HostPeer::queue`](crate::HostPeer::queue), towards the peer with the ID `peer`. The
    /// channel, 0 to 7, is also the vector.
    pub fn queue(&self, peer: u16, channel: usize) -> Result<Queue<'_>, Error> {
        let lacking = |what| Error::new(ErrorKind::Config, format!("a queue needs {what}"));
        if peer == self.id() {
            return Err(lacking("another peer".into()));
        }
        let incoming = self.doorbell(self.id(), channel);
        let incoming = incoming.ok_or_else(|| lacking(format!("vector {channel} at this peer")))?;
        let peer_end = Box::new(move || {
            let doorbell = self.client.doorbell(peer, channel);
            PeerEnd { is_attached: doorbell.is_some(), doorbell }
        });
        let side = if self.id() < peer { Side::Zero } else { Side::One };
        let memory = self.client.memory();
        QueueLink { memory, side, open: &self.queues, incoming, peer_end }.open(channel)
    }

    /// As [`HostPeer::wipe_queue`](crate::HostPeer::wipe_queue).
    pub fn wipe_queue(&self, channel: usize) -> Result<(), Error> {
        queue::wipe(self.client.memory(), &self.queues, channel)
    }

    pub(crate) fn client(&self) -> &Connection {
        &self.client
    }

    /// The eventfd of a peer's vector. If the server may still be sending it, this waits briefly.
    fn doorbell(&self, peer: u16, vector: usize) -> Option<Arc<EventFlag>> {
        let started = Instant::now();
        loop {
            let may_come = vector < self.client.vectors()
                && started.elapsed() < VECTOR_TIMEOUT
                && self.client.doorbell(peer, 0).is_some();
            match self.client.doorbell(peer, vector) {
                None if may_come => std::thread::sleep(Duration::from_micros(200)),
                found => return found,
            }
        }
    }
}

fn unreachable_memory(error: std::io::Error) -> Error {
    Error::from_cause(ErrorKind::Link, error).about("cannot reach the shared memory")
}

impl PeerState {
    /// Reports arrivals before rings, and departures after them, so that a peer's rings come
    /// between its `Joined` and its `Left`.
    fn next_activity(
        &mut self,
        present: &BTreeMap<u16, Arc<EventFlag>>,
    ) -> Option<IvshmemActivity> {
        let is_replaced = |id: &u16, reported: &mut Arc<EventFlag>| {
            present.get(id).is_some_and(|now| !Arc::ptr_eq(now, reported))
        };
        if let Some((id, _)) = self.reported.extract_if(.., is_replaced).next() {
            return Some(IvshmemActivity::Left(id));
        }
        if let Some((&id, vector)) = present.iter().find(|(id, _)| !self.reported.contains_key(id))
        {
            self.reported.insert(id, vector.clone());
            return Some(IvshmemActivity::Joined(id));
        }
        let (count, raised) = (
            self.own_vectors.len(),
            EventFlag::raised_among(self.own_vectors.iter().map(|it| &**it)),
        );
        let mut turns = (self.turn..self.turn + count).map(|vector| vector % count);
        if let Some(vector) =
            turns.find(|&vector| raised >> vector & 1 != 0 && self.own_vectors[vector].take())
        {
            self.turn = vector + 1;
            return u16::try_from(vector).ok().map(IvshmemActivity::Vector);
        }
        let (id, _) = self.reported.extract_if(.., |id, _| !present.contains_key(id)).next()?;
        Some(IvshmemActivity::Left(id))
    }
}

impl fmt::Debug for IvshmemPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IvshmemPeer")
            .field("id", &self.id())
            .field("peers", &self.peers())
            .finish_non_exhaustive()
    }
}

//! The ivshmem client: joins a server, and keeps track of the other peers and their eventfds.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use tandem_os::{Context, EventFlag, Role, Worker, await_readable};

use super::{MEMORY, OUT_OF_DESCRIPTORS, RESTART, TOO_MANY_PEERS, VERSION, check_vectors};
use crate::deadline::JoinDeadline;
use crate::error::Error;
use crate::fds;
use crate::memory::SharedMemory;
use crate::socket::{MAGIC, connect};

/// How long to wait for a server that is still starting, or for our first vector.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The most messages to read before checking again whether to stop.
const BATCH: usize = 1024;

/// Each peer's eventfds by vector, this one's own included.
pub type Peers = BTreeMap<u16, Vec<Arc<EventFlag>>>;

type Observer = Box<dyn FnMut(Result<&Peers, Error>) + Send>;

/// Cuts the server's stream into messages, however it was split.
struct MessageReader {
    stream: Arc<UnixStream>,
    bytes: [u8; 8],
    filled: usize,
    fds: Vec<OwnedFd>,
    has_ended: bool,
}

impl MessageReader {
    fn try_next(&mut self) -> Result<Option<(i64, Option<OwnedFd>)>, Error> {
        while self.filled < self.bytes.len() && !self.has_ended {
            match fds::receive(&self.stream, &mut self.bytes[self.filled..], &mut self.fds, 1)? {
                None => return Ok(None),
                Some(0) => self.has_ended = true,
                Some(count) => self.filled += count,
            }
        }
        self.filled = 0;
        if self.has_ended {
            return Ok(None);
        }
        Ok(Some((i64::from_le_bytes(self.bytes), self.fds.pop())))
    }

    fn next(&mut self, deadline: JoinDeadline) -> Result<(i64, Option<OwnedFd>), Error> {
        loop {
            match self.try_next()? {
                Some(message) => return Ok(message),
                None if self.has_ended => {
                    return Err(Error::Protocol("it hung up during the join"));
                }
                None => deadline.wait(Some(self.stream.as_fd()), "the ivshmem server")?,
            }
        }
    }
}

struct Inbound {
    messages: MessageReader,
    observer: Option<Observer>,
    /// A failure that came while there was no observer. The next observer gets it.
    failure: Option<Error>,
}

/// One peer of an ivshmem server.
pub struct Client {
    id: u16,
    vectors: usize,
    memory: Arc<SharedMemory>,
    peers: RwLock<Peers>,
    met: EventFlag,
    disconnected: EventFlag,
    /// Raised when the server confirms a restart, or hangs up.
    has_answered: EventFlag,
    inbound: Mutex<Inbound>,
}

impl Client {
    /// Joins with up to `vectors` vectors. A thread follows the server until the connection is dropped.
    pub fn join(path: &Path, vectors: u16, deadline: JoinDeadline) -> Result<Connection, Error> {
        check_vectors(vectors)?;
        Self::over(connect_with_retry(path, deadline)?, vectors, deadline)
    }

    /// As [`Self::join`], over a connection to the server that exists already.
    pub fn over(
        stream: UnixStream,
        vectors: u16,
        deadline: JoinDeadline,
    ) -> Result<Connection, Error> {
        let stream = Arc::new(stream);
        let mut messages = MessageReader {
            stream: stream.clone(),
            bytes: [0; 8],
            filled: 0,
            fds: Vec::new(),
            has_ended: false,
        };
        let (id, memory) = read_opening(&mut messages, deadline)?;
        let client = Arc::new(Self {
            id,
            vectors: vectors.into(),
            memory: Arc::new(memory),
            peers: RwLock::default(),
            met: EventFlag::new()?,
            disconnected: EventFlag::new()?,
            has_answered: EventFlag::new()?,
            inbound: Mutex::new(Inbound { messages, observer: None, failure: None }),
        });
        // The server sends our own vectors last, so once the first arrives we know every earlier
        // peer.
        while client.catch_up() && !client.peers.read().contains_key(&id) {
            match deadline.at_most(STARTUP_TIMEOUT).wait(Some(stream.as_fd()), "its vectors") {
                Err(Error::Silent(_)) => break,
                waited => waited?,
            }
        }
        if let Some(error) = client.inbound.lock().failure.take() {
            return Err(error);
        }

        let follower = client.clone();
        let worker = Worker::spawn("tandem-ivshmem", Role::Socket, move |stop| {
            while !stop.is_raised() && follower.catch_up() {
                let _ = await_readable([stream.as_fd(), stop.as_fd()], None);
            }
        });
        Ok(Connection { client, _worker: worker? })
    }

    /// The ID that the server gave this peer.
    pub fn id(&self) -> u16 {
        self.id
    }

    /// The most vectors that it keeps of any peer, itself included.
    pub fn vectors(&self) -> usize {
        self.vectors
    }

    /// The shared memory. Another process may be able to shrink it: see [`SharedMemory::foreign`].
    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    /// Raised when the first other peer is known, and never lowered.
    pub fn met(&self) -> &EventFlag {
        &self.met
    }

    /// Raised when the connection to the server has ended, so that no new peer can become known.
    /// All that the server sent has been applied by then.
    pub fn disconnected(&self) -> &EventFlag {
        &self.disconnected
    }

    /// The IDs of the other peers, after reading what the server has sent so far.
    pub fn others(&self) -> Vec<u16> {
        self.catch_up();
        self.peers.read().keys().copied().filter(|&id| id != self.id).collect()
    }

    /// The eventfd of a peer's vector. A newcomer can ring us before our thread has read of its
    /// arrival, so on a miss this reads the socket and tries again. That may call the observer: do
    /// not hold a lock that the observer takes.
    pub fn doorbell(&self, peer: u16, vector: usize) -> Option<Arc<EventFlag>> {
        let known = || self.peers.read().get(&peer)?.get(vector).cloned();
        known().or_else(|| {
            self.catch_up();
            known()
        })
    }

    /// Calls `observer` now, after each change, and if the connection fails. A server that merely
    /// ends is no failure: the peers stay as they are.
    pub fn observe(&self, mut observer: impl FnMut(Result<&Peers, Error>) + Send + 'static) {
        let mut inbound = self.inbound.lock();
        observer(inbound.failure.take().map_or(Ok(&self.peers.read()), Err));
        inbound.observer = Some(Box::new(observer));
    }

    /// Drops the observer. When this returns, it is not running and will not be called again.
    pub fn stop_observing(&self) {
        let observer = self.inbound.lock().observer.take();
        drop(observer);
    }

    /// Drops this peer's pending doorbells, and asks the server to tell the others that it left and
    /// joined. Returns false if the server hung up in response, so that the client must join again.
    pub fn restart(&self, deadline: JoinDeadline) -> Result<bool, Error> {
        let has_server = self.catch_up();
        for flag in self.peers.read().get(&self.id).into_iter().flatten() {
            flag.take();
        }
        if !has_server {
            return Ok(true);
        }
        self.has_answered.take();
        // If this fails the server has hung up, which the thread that follows it will see.
        let _ = fds::send(&self.inbound.lock().messages.stream, &[RESTART], &[]);
        while !self.has_answered.take() && self.catch_up() {
            deadline.wait(Some(self.has_answered.as_fd()), "the ivshmem server")?;
        }
        Ok(self.catch_up())
    }

    /// Applies the messages that the server has sent. Returns false once the connection has ended.
    fn catch_up(&self) -> bool {
        let Inbound { messages, observer, failure } = &mut *self.inbound.lock();
        let mut batch =
            std::iter::from_fn(|| messages.try_next().transpose()).take(BATCH).peekable();
        if batch.peek().is_some() {
            let applied = batch.try_for_each(|message| self.apply(message?));
            messages.has_ended |= applied.is_err();
            let peers = self.peers.read();
            match observer {
                Some(observer) => observer(applied.map(|()| &*peers)),
                None => *failure = applied.err(),
            }
        }
        if messages.has_ended {
            self.disconnected.raise();
            self.has_answered.raise();
        }
        !messages.has_ended
    }

    fn apply(&self, (id, fd): (i64, Option<OwnedFd>)) -> Result<(), Error> {
        let id =
            u16::try_from(id).map_err(|_| Error::Protocol("it names a peer outside 0 to 65535"))?;
        let mut peers = self.peers.write();
        let Some(fd) = fd else {
            if id == self.id {
                self.has_answered.raise();
            } else {
                peers.remove(&id);
            }
            return Ok(());
        };
        let vectors = peers.entry(id).or_default();
        if vectors.len() < self.vectors {
            vectors.push(Arc::new(fds::adopt_eventfd(fd)?));
        }
        if id != self.id {
            self.met.raise();
        }
        Ok(())
    }
}

fn connect_with_retry(path: &Path, deadline: JoinDeadline) -> Result<UnixStream, Error> {
    let startup_deadline = deadline.at_most(STARTUP_TIMEOUT);
    loop {
        match connect(path)? {
            Ok(stream) => return Ok(stream),
            Err(Errno::AGAIN) => deadline.wait(None, "the ivshmem server")?,
            Err(Errno::NOENT | Errno::CONNREFUSED) => {
                startup_deadline.wait(None, "an ivshmem server; start `tandem broker` there")?
            }
            Err(errno) => Err(errno).context("connect to the socket")?,
        }
    }
}

/// Reads the server's first three messages, and returns our ID and the shared memory.
fn read_opening(
    messages: &mut MessageReader,
    deadline: JoinDeadline,
) -> Result<(u16, SharedMemory), Error> {
    match messages.next(deadline)?.0 {
        VERSION => {}
        TOO_MANY_PEERS => return Err(Error::BrokerFull),
        OUT_OF_DESCRIPTORS => return Err(Error::BrokerOutOfDescriptors),
        magic if magic.to_le_bytes() == MAGIC => return Err(Error::IsAMailbox),
        version => return Err(Error::IvshmemVersion(version)),
    }
    let id = u16::try_from(messages.next(deadline)?.0);
    let id = id.map_err(|_| Error::Protocol("it gives an ID outside 0 to 65535"))?;
    match messages.next(deadline)? {
        (MEMORY, Some(fd)) => Ok((id, SharedMemory::foreign(fd)?)),
        _ => Err(Error::Protocol("its third message is not the shared memory")),
    }
}

/// A connected client. Dropping this disconnects from the server.
pub struct Connection {
    client: Arc<Client>,
    _worker: Worker,
}

impl std::ops::Deref for Connection {
    type Target = Arc<Client>;

    fn deref(&self) -> &Arc<Client> {
        &self.client
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.client.inbound.lock().messages.stream.shutdown(std::net::Shutdown::Both);
        // The observer may hold an `Arc` of the client, and that cycle would leak both.
        self.client.stop_observing();
    }
}

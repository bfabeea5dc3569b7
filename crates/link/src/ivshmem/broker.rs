//! The broker: Tandem's ivshmem server, which runs on a thread of its own.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use tandem_os::{Context, EventFlag, Role, Worker, poll_until};

use super::outbox::Outbox;
use super::{OUT_OF_DESCRIPTORS, RESTART, TOO_MANY_PEERS, check_vectors};
use crate::error::Error;
use crate::fds;
use crate::limits::MAX_PEERS;
use crate::memory::{DEFAULT_IVSHMEM_SIZE, check_shm_size, open_memory, sealed_memfd};
use crate::socket::PrivateListener;

/// The wait before retrying after the kernel ran out of a resource. No poll event reports its
/// return.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// What a broker hands out.
#[derive(Clone)]
pub struct BrokerOptions {
    /// The size of the shared memory. The default is that of an existing memory file, or else 4
    /// MiB.
    pub shm_size: Option<u64>,
    /// The number of vectors that each peer gets.
    pub vectors: u16,
    /// A file to use as the shared memory, in place of a sealed memfd.
    pub memory_file: Option<PathBuf>,
    /// Called with the reason when a client is refused, but only for the first of consecutive
    /// refusals. It must not block.
    pub on_refusal: Arc<dyn Fn(Error) + Send + Sync>,
}

impl Default for BrokerOptions {
    fn default() -> Self {
        Self { shm_size: None, vectors: 1, memory_file: None, on_refusal: Arc::new(|_| {}) }
    }
}

/// A running server. Dropping it ends the thread and removes the socket.
pub struct Broker {
    peers: Arc<AtomicUsize>,
    _worker: Worker,
}

impl Broker {
    /// Starts a broker. It is listening at `path` when this returns.
    pub fn start(path: &Path, options: BrokerOptions) -> Result<Self, Error> {
        Ok(Self::with_clients(Some(path), options, 0)?.0)
    }

    /// Starts with `count` clients connected, and returns their connections in the order of their
    /// IDs, from 0. Without a `path`, no others can come.
    pub fn with_clients(
        path: Option<&Path>,
        options: BrokerOptions,
        count: usize,
    ) -> Result<(Self, Vec<UnixStream>), Error> {
        check_vectors(options.vectors)?;
        if let Some(size) = options.shm_size {
            check_shm_size(size)?;
        }
        let listener = path.map(PrivateListener::bind).transpose()?;
        let memory = Arc::new(match &options.memory_file {
            Some(file) => open_memory(file, options.shm_size)?.into(),
            None => {
                sealed_memfd("tandem-ivshmem", options.shm_size.unwrap_or(DEFAULT_IVSHMEM_SIZE))?
            }
        });
        let peers = Arc::<AtomicUsize>::default();
        let mut server = Server {
            listener,
            memory,
            options,
            members: Vec::new(),
            reserve_fd: EventFlag::new().ok(),
            is_refusing: false,
            retry_at: None,
        };
        let mut clients = Vec::new();
        for _ in 0..count {
            let (ours, theirs) = UnixStream::pair().context("connect to the broker")?;
            server.add_client(ours)?;
            clients.push(theirs);
        }
        let count = peers.clone();
        let worker =
            Worker::spawn("tandem-broker", Role::Socket, move |stop| server.run(stop, &count));
        Ok((Self { peers, _worker: worker? }, clients))
    }

    /// The clients that are connected now.
    pub fn peers(&self) -> usize {
        self.peers.load(Ordering::Acquire)
    }
}

struct Member {
    id: u16,
    stream: UnixStream,
    vectors: Arc<[EventFlag]>,
    outbox: Outbox,
    /// The client's socket is full. Nothing more is sent until poll reports an event on it.
    is_stalled: bool,
}

struct Server {
    listener: Option<PrivateListener>,
    memory: Arc<OwnedFd>,
    options: BrokerOptions,
    /// The clients, oldest first, so that the others are told of a newcomer before it can ring
    /// them.
    members: Vec<Member>,
    /// A descriptor held in reserve and closed just before each accept, so that a client can be
    /// accepted and told why it is refused even when the process has no other descriptors left.
    reserve_fd: Option<EventFlag>,
    is_refusing: bool,
    retry_at: Option<Instant>,
}

impl Server {
    fn run(mut self, stop: &EventFlag, count: &AtomicUsize) {
        while !stop.is_raised() {
            count.store(self.members.len(), Ordering::Release);
            for member in self.members.iter_mut().filter(|member| !member.is_stalled) {
                match member.outbox.flush(&member.stream) {
                    Err(Errno::AGAIN) => member.is_stalled = true,
                    // Either the client hung up, which the next poll shows, or too many descriptors
                    // are in flight.
                    Err(_) => self.retry_at = Some(Instant::now() + RETRY_INTERVAL),
                    Ok(()) => {}
                }
            }
            let events = self.wait(stop);
            self.retry_at = None;
            // Handle departures first, so that a client that replaces another gets its ID.
            self.read_clients(&events);
            self.accept_client();
        }
    }

    /// Waits for activity, and returns the poll events. The members' come first, in order.
    fn wait(&self, stop: &EventFlag) -> Vec<PollFlags> {
        let interest = |it: &Member| {
            if it.is_stalled { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
        };
        let mut fds: Vec<_> =
            self.members.iter().map(|it| PollFd::new(&it.stream, interest(it))).collect();
        fds.push(PollFd::new(stop, PollFlags::IN));
        if let (Some(listener), Some(_)) = (&self.listener, &self.reserve_fd) {
            fds.push(PollFd::new(listener, PollFlags::IN));
        }
        if poll_until(&mut fds, self.retry_at).is_err() {
            std::thread::sleep(RETRY_INTERVAL);
        }
        fds.iter().map(PollFd::revents).collect()
    }

    /// Handles input from clients. A client may announce a restart; any other byte, or a hang-up,
    /// disconnects it.
    fn read_clients(&mut self, events: &[PollFlags]) {
        let (mut events, mut gone, mut restarted) = (events.iter(), Vec::new(), Vec::new());
        self.members.retain_mut(|member| {
            let event = events.next().copied().unwrap_or(PollFlags::empty());
            member.is_stalled &= event.is_empty();
            if event.difference(PollFlags::OUT).is_empty() {
                return true;
            }
            let mut byte = [0];
            let read = fds::receive(&member.stream, &mut byte, &mut Vec::new(), 0);
            let is_restart = matches!(read, Ok(Some(1))) && byte == [RESTART];
            if is_restart {
                restarted.push((member.id, member.vectors.clone()));
            } else {
                gone.push(member.id);
            }
            is_restart
        });
        for member in &mut self.members {
            for &id in &gone {
                member.outbox.left(id);
            }
            // A restart keeps the eventfds, so a peer that learns of it late loses no doorbell.
            for (id, vectors) in &restarted {
                if *id == member.id {
                    member.outbox.confirm_restart(*id);
                } else {
                    member.outbox.left(*id);
                    member.outbox.joined(*id, vectors.clone());
                }
            }
        }
    }

    fn accept_client(&mut self) {
        let Some(listener) = &self.listener else { return };
        self.reserve_fd = None;
        let caller = listener.try_accept();
        self.reserve_fd = EventFlag::new().ok();
        let verdict =
            caller.transpose().map(|caller| caller.and_then(|stream| self.add_client(stream)));
        if self.reserve_fd.is_none() {
            self.reserve_fd = EventFlag::new().ok();
            self.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        }
        match verdict {
            Some(Err(why)) if !std::mem::replace(&mut self.is_refusing, true) => {
                (self.options.on_refusal)(why)
            }
            Some(Ok(())) => self.is_refusing = false,
            _ => {}
        }
    }

    fn add_client(&mut self, stream: UnixStream) -> Result<(), Error> {
        let refuse = |code: i64, why| {
            let _ = fds::send(&stream, &code.to_le_bytes(), &[]);
            why
        };
        let free = (0..MAX_PEERS).find(|&id| self.members.iter().all(|member| member.id != id));
        let id = free.ok_or_else(|| refuse(TOO_MANY_PEERS, Error::BrokerFull))?;
        let vectors: Option<Arc<[EventFlag]>> =
            (0..self.options.vectors).map(|_| EventFlag::new().ok()).collect();
        let vectors =
            vectors.ok_or_else(|| refuse(OUT_OF_DESCRIPTORS, Error::BrokerOutOfDescriptors))?;
        limit_send_buffer(&stream, vectors.len());

        let mut outbox = Outbox::new(id, self.memory.clone());
        for member in &mut self.members {
            member.outbox.joined(id, vectors.clone());
            outbox.joined(member.id, member.vectors.clone());
        }
        outbox.joined(id, vectors.clone());
        self.members.push(Member { id, stream, vectors, outbox, is_stalled: false });
        Ok(())
    }
}

/// Shrinks a client's send buffer. Descriptors that wait unread in a socket count against the
/// sender's RLIMIT_NOFILE, so each client gets only a share of that limit, but always enough for
/// one join.
fn limit_send_buffer(stream: &UnixStream, vectors: usize) {
    const BYTES_PER_MESSAGE: usize = 512;
    let limit =
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    let share = usize::try_from((limit / u64::from(2 * MAX_PEERS)).min(256)).unwrap_or(0);
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(
        stream,
        share.max(vectors + 4) * BYTES_PER_MESSAGE,
    );
}

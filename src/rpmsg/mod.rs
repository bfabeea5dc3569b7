//! An end of rpmsg in the host process, which lets a test stand in for firmware or for Linux.

mod doorbell;
mod endpoints;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use doorbell::Doorbell;
use endpoints::Endpoints;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tandem_os::Worker;
use tandem_rpmsg::{Bus, Layout, Memory, Message, Role};
use tandem_spec::{Error, ErrorKind};

use crate::ivshmem::{Ivshmem, IvshmemPeer};
use crate::link::Link;
use crate::peer::HostPeer;
use crate::stop::{deadline_after, has_passed};

/// What [`RpmsgPeer::receive`] returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RpmsgMessage {
    /// The sender's endpoint, to which an answer goes.
    pub source: u32,
    /// Up to 496 bytes.
    pub data: Vec<u8>,
}

struct Shared {
    // The bus points into the doorbell's memory, so it is declared, and dropped, first.
    endpoints: Mutex<Endpoints>,
    changed: Condvar,
    doorbell: Doorbell,
}

/// One end of rpmsg that a test drives. As the *remote* it stands in for firmware, and as the *host*
/// for Linux. An endpoint is only an address. Threads may share it, and dropping it leaves the link.
///
/// ```
/// use std::time::Duration;
/// use tandem::{Link, RpmsgPeer};
///
/// let (link, patience) = (Link::local(), Duration::from_secs(60));
/// let (host, remote) = (RpmsgPeer::host(&link)?, RpmsgPeer::remote(&link)?);
/// remote.announce("thermometer", 0x400)?;
/// let service = host.wait_for_service("thermometer", patience)?;
/// host.send(0x500, service, b"read", patience)?;
/// assert_eq!(remote.receive(0x400, patience)?.data, b"read");
/// # Ok::<(), tandem::Error>(())
/// ```
///
/// A thread of its own follows the other end through restarts, and announces the services again.
pub struct RpmsgPeer {
    _worker: Worker,
    shared: Arc<Shared>,
}

impl RpmsgPeer {
    /// Takes a free end of `link`, and publishes a resource table for a host to attach to.
    pub fn remote(link: &Link) -> Result<Self, Error> {
        Self::start(Doorbell::Mailbox(HostPeer::join(link)?), Role::Remote, Layout::Published)
    }

    /// Takes a free end of `link`, and attaches to each remote that publishes a resource table there.
    pub fn host(link: &Link) -> Result<Self, Error> {
        Self::start(Doorbell::Mailbox(HostPeer::join(link)?), Role::Host, Layout::Published)
    }

    /// The remote of Zephyr's ivshmem samples.
    pub fn zephyr_remote(server: &Ivshmem) -> Result<Self, Error> {
        Self::start(Doorbell::Ivshmem(IvshmemPeer::join(server)?), Role::Remote, Layout::Zephyr(0))
    }

    /// The host of Zephyr's ivshmem samples. Zephyr's remote uses the address in a descriptor as a
    /// pointer, so `address` must be where the remote has mapped the shared memory.
    pub fn zephyr_host(server: &Ivshmem, address: u64) -> Result<Self, Error> {
        Self::start(
            Doorbell::Ivshmem(IvshmemPeer::join(server)?),
            Role::Host,
            Layout::Zephyr(address),
        )
    }

    fn start(doorbell: Doorbell, role: Role, layout: Layout) -> Result<Self, Error> {
        if !doorbell.memory().is_sealed() {
            let why = "rpmsg needs memory that no peer can shrink, such as `tandem broker` gives";
            return Err(Error::new(ErrorKind::Link, why));
        }
        let bytes = doorbell.memory().bytes();
        // SAFETY: `Shared` keeps the mapping for longer than the bus, its seal keeps it from
        // shrinking, and it is only ever reached through pointers.
        let memory = unsafe { Memory::new(bytes.ptr_guard_mut().as_ptr(), bytes.len()) };
        let bus = memory.and_then(|memory| Bus::new(memory, role, layout)).map_err(convert)?;
        let endpoints = Mutex::new(Endpoints::new(bus));
        let shared = Arc::new(Shared { endpoints, changed: Condvar::new(), doorbell });
        let pumped = shared.clone();
        let worker = Worker::spawn("tandem-rpmsg", tandem_os::Role::Process, move |stop| {
            while !stop.is_raised() {
                let has_more = pumped.change(Endpoints::pump);
                if !has_more {
                    pumped.doorbell.wait(stop);
                }
            }
        })?;
        Ok(Self { _worker: worker, shared })
    }

    /// Offers a service at the endpoint `address`. It does not wait for the other end.
    pub fn announce(&self, name: &str, address: u32) -> Result<(), Error> {
        self.set_service(name, Some(address))
    }

    /// Ends a service. Linux then removes its device.
    pub fn withdraw(&self, name: &str) -> Result<(), Error> {
        self.set_service(name, None)
    }

    fn set_service(&self, name: &str, address: Option<u32>) -> Result<(), Error> {
        let set = |it: &mut Endpoints| it.set_service(name, address).map(|()| _ = it.pump());
        self.shared.change(set).map_err(convert)
    }

    /// The services that the other end has announced since it last started, with their addresses.
    pub fn services(&self) -> BTreeMap<String, u32> {
        self.shared.endpoints.lock().services.clone()
    }

    /// Waits until the other end has announced `name`, and returns that service's address.
    pub fn wait_for_service(&self, name: &str, timeout: Duration) -> Result<u32, Error> {
        let find = |it: &mut Endpoints| it.services.get(name).copied();
        self.wait(&format_args!("the service {name:?}"), timeout, find)
    }

    /// Waits until the rings have been set up `count` times. Each restart of the other end adds one.
    pub fn wait_for_connection(&self, count: u64, timeout: Duration) -> Result<(), Error> {
        self.wait(&"a connection", timeout, |it| (it.connections >= count).then_some(()))
    }

    /// Sends up to 496 bytes. It waits for the other end, and for a free buffer.
    pub fn send(
        &self,
        source: u32,
        destination: u32,
        data: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let message = Message::new(source, destination, data).map_err(convert)?;
        self.wait(&"a free buffer", timeout, |it| it.try_send(&message).then_some(()))
    }

    /// Waits for the next message to the endpoint `address`. Up to 1,024 messages are kept for all
    /// endpoints together; then the other end runs out of buffers.
    pub fn receive(&self, address: u32, timeout: Duration) -> Result<RpmsgMessage, Error> {
        let message =
            self.wait(&format_args!("a message to {address:#x}"), timeout, |it| it.take(address))?;
        Ok(RpmsgMessage { source: message.source, data: message.data().into() })
    }

    fn wait<T>(
        &self,
        awaited: &dyn fmt::Display,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Endpoints) -> Option<T>,
    ) -> Result<T, Error> {
        let (shared, deadline) = (&self.shared, deadline_after(timeout));
        let mut endpoints = shared.endpoints.lock();
        loop {
            let was_full = endpoints.is_full();
            let found = attempt(&mut endpoints);
            // The thread has left messages in the ring, and no doorbell will tell of them again.
            if was_full && !endpoints.is_full() {
                endpoints.pump();
                shared.changed.notify_all();
            }
            // The other end can make a ring block, so the lock must not be held across it.
            let must_kick = endpoints.bus.take_kick();
            if must_kick {
                MutexGuard::unlocked(&mut endpoints, || shared.doorbell.ring());
            }
            match (found, endpoints.failure, deadline) {
                (Some(found), ..) => return Ok(found),
                (None, Some(failure), _) => return Err(convert(failure)),
                _ if has_passed(deadline) => break,
                // A notification may have come while the lock was released, so try again first.
                _ if must_kick => {}
                (None, None, None) => shared.changed.wait(&mut endpoints),
                (None, None, Some(at)) => _ = shared.changed.wait_until(&mut endpoints, at),
            }
        }
        let hint = if !shared.doorbell.has_peer() {
            "; no peer is attached"
        } else if !endpoints.bus.is_connected() {
            "; the other end has not started rpmsg"
        } else if endpoints.is_full() {
            "; 1,024 messages wait to be received"
        } else {
            ""
        };
        Err(Error::timed_out(timeout, awaited).followed_by(hint))
    }
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut Endpoints) -> T) -> T {
        let mut endpoints = self.endpoints.lock();
        let (result, must_kick) = (change(&mut endpoints), endpoints.bus.take_kick());
        drop(endpoints);
        self.changed.notify_all();
        if must_kick {
            self.doorbell.ring();
        }
        result
    }
}

fn convert(error: tandem_rpmsg::Error) -> Error {
    let is_corrupt = matches!(error, tandem_rpmsg::Error::Corrupt(_));
    Error::from_cause(if is_corrupt { ErrorKind::Link } else { ErrorKind::Config }, error)
}

impl fmt::Debug for RpmsgPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RpmsgPeer").field("services", &self.services()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_that_blocks_holds_up_no_other_thread() {
        let (link, patience) = (Link::local(), Duration::from_secs(20));
        let (host, remote) = (RpmsgPeer::host(&link).unwrap(), RpmsgPeer::remote(&link).unwrap());
        host.wait_for_connection(1, patience).unwrap();
        remote.wait_for_connection(1, patience).unwrap();
        // Without its thread, the remote never empties its doorbell.
        let RpmsgPeer { _worker: worker, shared: remote } = remote;
        drop(worker);
        let Doorbell::Mailbox(peer) = &remote.doorbell else { unreachable!() };
        let bell = peer.end().incoming(tandem_link::Event::Data(doorbell::CHANNEL));
        while bell.eventfd().write(u64::MAX - 1).is_err() {
            bell.take();
        }
        let blocking = nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty());
        nix::fcntl::fcntl(&**bell, blocking).unwrap();

        let is_unlocked = std::thread::scope(|scope| {
            scope.spawn(|| host.send(0x500, 0x400, b"hello", patience).unwrap());
            let (deadline, receive) = (deadline_after(patience), |it: &mut Endpoints| {
                it.pump();
                it.take(0x400)
            });
            while remote.change(receive).is_none() && !has_passed(deadline) {
                std::thread::yield_now();
            }
            let is_unlocked = host.shared.endpoints.try_lock_for(patience).is_some();
            bell.take();
            is_unlocked
        });
        assert!(is_unlocked);
    }
}

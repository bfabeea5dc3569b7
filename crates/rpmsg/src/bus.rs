//! One end of rpmsg: the handshake, and messages on the two rings.

use core::sync::atomic::{Ordering, fence};

use crate::error::Error;
use crate::memory::{Memory, ReadMemory};
use crate::message::{Message, read_message};
use crate::protocol::BUFFER_SIZE;
use crate::ring_layout::{Place, RingLayout};
use crate::table::{self, DRIVER_OK, Device, TAKEN};
use crate::vring::{Buffers, Vring, buffer_bytes};

/// In the status byte: the remote has given these rings up. A host that starts anew clears it.
const NEEDS_RESET: u8 = 0x40;
/// ACKNOWLEDGE, DRIVER and DRIVER_OK.
const HOST_IS_READY: u8 = 7;
/// The room that Zephyr's samples leave for the status byte, and for each ring.
const ZEPHYR_PART: usize = 0x400;

/// Which end this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Linux's part: it sets the rings up, and hears of services.
    Host,
    /// The firmware's part.
    Remote,
}

/// Where the two ends find the rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// The remote publishes a resource table at offset 0, and the host attaches to it.
    Published,
    /// For a remote that its host has loaded. Its resource table is at this offset.
    Loaded(usize),
    /// The fixed places of Zephyr's ivshmem samples. A host must give the address at which the remote
    /// has mapped the memory. A remote finds the host's by itself.
    Zephyr(u64),
}

struct Session {
    status: usize,
    outgoing: Vring,
    incoming: Vring,
}

/// One end. After each call, ring the other end's doorbell if [`Self::take_kick`] says so.
pub struct Bus {
    memory: Memory,
    role: Role,
    layout: Layout,
    session: Option<Session>,
    connections: u64,
    must_kick: bool,
}

impl Bus {
    /// Call [`Self::poll`] next.
    pub fn new(memory: Memory, role: Role, layout: Layout) -> Result<Self, Error> {
        let must_kick = (role, layout) == (Role::Remote, Layout::Published);
        if must_kick {
            table::publish(&memory)?;
        }
        Ok(Self { memory, role, layout, session: None, connections: 0, must_kick })
    }

    /// Whether messages can pass.
    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    /// Whether the other end must now get a doorbell.
    pub fn take_kick(&mut self) -> bool {
        core::mem::take(&mut self.must_kick)
    }

    /// Follows the other end as it starts and restarts. Call it after each doorbell. It returns
    /// true at each new connection, on which services must be announced again.
    pub fn poll(&mut self) -> Result<bool, Error> {
        let role = self.role;
        let session = match role {
            Role::Host if self.has_new_remote() => {
                self.connections += 1;
                self.must_kick = true;
                self.connect_as_host()
            }
            Role::Remote if self.has_new_host() => self.connect_as_remote(),
            _ => return Ok(false),
        };
        self.session = self.guard(session.map(Some))?;
        Ok(self.is_connected())
    }

    /// Returns false if there is no connection or no free buffer. A doorbell tells when to try again.
    pub fn try_send(&mut self, message: &Message) -> Result<bool, Error> {
        let Some(Session { outgoing, .. }) = &mut self.session else { return Ok(false) };
        let memory = &self.memory;
        let mut send = || {
            let mut buffer =
                outgoing.take_new().map_or_else(|| outgoing.take(memory), |it| Ok(Some(it)))?;
            if buffer.is_none() {
                outgoing.set_quiet(memory, false)?;
                // A buffer that came before the other end saw the flag has had no doorbell.
                fence(Ordering::SeqCst);
                buffer = outgoing.take(memory)?;
            }
            let Some(buffer) = buffer else { return Ok(false) };
            outgoing.set_quiet(memory, true)?;
            let length = message.write(memory, buffer.offset, buffer.size)?;
            self.must_kick |= outgoing.give(memory, &buffer, length)?;
            Ok(true)
        };
        let result = send();
        self.guard(result)
    }

    /// The next message, if one waits.
    pub fn try_receive(&mut self) -> Result<Option<Message>, Error> {
        let Some(Session { incoming, .. }) = &mut self.session else { return Ok(None) };
        let mut receive = || {
            let Some(buffer) = incoming.take(&self.memory)? else { return Ok(None) };
            let message = read_message(&self.memory, buffer.offset, buffer.size)?;
            // OpenAMP's host takes the length of a returned buffer for its capacity.
            let length = if self.role == Role::Host { BUFFER_SIZE } else { buffer.size };
            self.must_kick |= incoming.give(&self.memory, &buffer, length)?;
            Ok(Some(message))
        };
        let result = receive();
        self.guard(result)
    }

    /// Takes the bus down at an error. What looks corrupt while the other end starts anew is no error.
    fn guard<T: Default>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        if result.is_ok() {
            return result;
        }
        let is_restarting = match self.role {
            Role::Host => self.has_new_remote(),
            Role::Remote => !self.is_host_ready(),
        };
        if let (Role::Remote, false, Ok(status)) = (self.role, is_restarting, self.status()) {
            let _ = self.memory.store8(status, HOST_IS_READY | NEEDS_RESET);
        }
        self.session = None;
        if is_restarting { Ok(T::default()) } else { result }
    }

    fn has_new_remote(&self) -> bool {
        let is_first = self.connections == 0;
        match self.layout {
            Layout::Zephyr(_) => is_first,
            _ => table::is_at(&self.memory, 0) && (is_first || !table::is_taken(&self.memory)),
        }
    }

    fn has_new_host(&mut self) -> bool {
        if !self.is_host_ready() {
            self.session = None;
            return false;
        }
        let is_intact = |ring: &Vring| ring.is_intact(&self.memory);
        self.session.as_ref().is_none_or(|it| !is_intact(&it.outgoing) || !is_intact(&it.incoming))
    }

    fn is_host_ready(&self) -> bool {
        if self.layout == Layout::Published && !table::is_taken(&self.memory) {
            return false;
        }
        let status = self.status().and_then(|at| self.memory.load8(at));
        status.is_ok_and(|status| status & (DRIVER_OK | NEEDS_RESET) == DRIVER_OK)
    }

    /// The offset of the status byte.
    fn status(&self) -> Result<usize, Error> {
        match (&self.session, self.layout) {
            (Some(session), _) => Ok(session.status),
            (_, Layout::Zephyr(_)) => Ok(0),
            _ => self.device().map(Device::status),
        }
    }

    fn device(&self) -> Result<Device, Error> {
        Device::find(&self.memory, if let Layout::Loaded(table) = self.layout { table } else { 0 })
    }

    /// Ring 0 carries messages to the host, and ring 1 to the remote.
    fn places(&self) -> Result<[Place; 2], Error> {
        if let Layout::Zephyr(_) = self.layout {
            let start = |parts: usize| self.memory.size() - parts * ZEPHYR_PART;
            return Ok([2, 1].map(|parts| Place { start: start(parts), alignment: 4, size: 16 }));
        }
        let device = self.device()?;
        Ok([device.ring(&self.memory, 0)?, device.ring(&self.memory, 1)?])
    }

    fn connect_as_remote(&mut self) -> Result<Session, Error> {
        self.session = None;
        let (memory, [to_host, to_remote]) = (&self.memory, self.places()?);
        let mut base = 0;
        if let Layout::Zephyr(_) = self.layout {
            // The host's first descriptor holds its first buffer, which follows the status.
            let mut address = [0; 8];
            memory.read(to_host.start, &mut address)?;
            base = u64::from_le_bytes(address).wrapping_sub(ZEPHYR_PART as u64);
        }
        let open = |place| Vring::open(memory, place, Buffers::Borrowed { base });
        let (outgoing, incoming) = (open(to_host)?, open(to_remote)?);
        if !outgoing.is_intact(memory) || !incoming.is_intact(memory) {
            return Err(Error::Corrupt("the rings were not empty at the start"));
        }
        outgoing.set_quiet(memory, true)?;
        Ok(Session { status: self.status()?, outgoing, incoming })
    }

    fn connect_as_host(&mut self) -> Result<Session, Error> {
        self.session = None;
        let (memory, status) = (&self.memory, self.status());
        status.and_then(|status| memory.store8(status, 0)).ok();
        let (places, start, end, base) = if let Layout::Zephyr(base) = self.layout {
            (self.places()?, ZEPHYR_PART, memory.size() - 2 * ZEPHYR_PART, base)
        } else {
            memory.store32(TAKEN, 1)?;
            fence(Ordering::SeqCst);
            let (places, start) = self.allocate_rings()?;
            (places, start, memory.size(), 0)
        };
        let second = start + buffer_bytes(places[0]);
        if second + buffer_bytes(places[1]) > end {
            return Err(Error::TooSmall);
        }
        let own = |start, remote_writes| Buffers::Own { start, base, remote_writes };
        let mut incoming = Vring::open(memory, places[0], own(start, true))?;
        let outgoing = Vring::open(memory, places[1], own(second, false))?;
        while let Some(buffer) = incoming.take_new() {
            incoming.give(memory, &buffer, BUFFER_SIZE)?;
        }
        outgoing.set_quiet(memory, true)?;
        memory.store8(status?, HOST_IS_READY)?;
        Ok(Session { status: status?, outgoing, incoming })
    }

    /// Puts each ring into the last quarter of the memory, unless the table fixes a place below that.
    /// Also returns where the free memory starts.
    fn allocate_rings(&self) -> Result<([Place; 2], usize), Error> {
        let (device, mut places) = (self.device()?, self.places()?);
        let pool = self.memory.size().min(1 << 30) / 4 * 3;
        let mut free = pool;
        for (index, place) in places.iter_mut().enumerate().filter(|it| it.1.start >= pool) {
            place.start = free;
            free = RingLayout::new(*place)?.end().next_multiple_of(4096);
            device.move_ring(&self.memory, index, place.start)?;
        }
        device.accept_features(&self.memory).map(|()| (places, free))
    }
}

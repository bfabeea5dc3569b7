//! What a broker still has to tell one client.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tandem_os::EventFlag;

use crate::fds;

type Descriptor = Arc<dyn AsFd + Send + Sync>;

/// The messages that wait for one client. A peer's eventfds are dropped from it when that peer
/// leaves, so a client that never reads costs a bounded amount.
pub(super) struct Outbox {
    /// The first three messages: the version, the client's ID and the memory.
    opening: VecDeque<(i64, Option<Descriptor>)>,
    updates: VecDeque<PeerUpdate>,
}

enum PeerUpdate {
    Joined { id: u16, vectors: Arc<[EventFlag]>, sent: usize },
    Left(u16),
}

impl Outbox {
    pub(super) fn new(id: u16, memory: Descriptor) -> Self {
        let opening = [(super::VERSION, None), (id.into(), None), (super::MEMORY, Some(memory))];
        Self { opening: opening.into(), updates: VecDeque::new() }
    }

    pub(super) fn joined(&mut self, id: u16, vectors: Arc<[EventFlag]>) {
        self.updates.push_back(PeerUpdate::Joined { id, vectors, sent: 0 });
    }

    /// Queues the departure of `peer`, unless none of its arrival has been sent yet: then the
    /// client is told of neither.
    pub(super) fn left(&mut self, peer: u16) {
        let arrival = self
            .updates
            .iter()
            .position(|update| matches!(update, PeerUpdate::Joined { id, .. } if *id == peer));
        if !matches!(
            arrival.and_then(|at| self.updates.remove(at)),
            Some(PeerUpdate::Joined { sent: 0, .. })
        ) {
            self.updates.push_back(PeerUpdate::Left(peer));
        }
    }

    /// Answers the restart of this client, whose ID is `id`.
    pub(super) fn confirm_restart(&mut self, id: u16) {
        if !self
            .updates
            .iter()
            .any(|update| matches!(update, PeerUpdate::Left(left) if *left == id))
        {
            self.updates.push_back(PeerUpdate::Left(id));
        }
    }

    /// Sends until it is empty, or the socket takes no more.
    pub(super) fn flush(&mut self, stream: &UnixStream) -> rustix::io::Result<()> {
        while let Some((value, fd)) = self.opening.front() {
            fds::send(stream, &value.to_le_bytes(), fd.as_ref().map(|fd| fd.as_fd()).as_slice())?;
            self.opening.pop_front();
        }
        while let Some(update) = self.updates.front_mut() {
            match update {
                PeerUpdate::Left(id) => fds::send(stream, &i64::from(*id).to_le_bytes(), &[])?,
                PeerUpdate::Joined { id, vectors, sent } => {
                    for vector in &vectors[*sent..] {
                        fds::send(stream, &i64::from(*id).to_le_bytes(), &[vector.as_fd()])?;
                        *sent += 1;
                    }
                }
            }
            self.updates.pop_front();
        }
        Ok(())
    }
}

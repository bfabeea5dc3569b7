//! The link under an rpmsg peer: its memory, and a doorbell each way.

use std::sync::Arc;
use std::time::Duration;

use tandem_link::SharedMemory;
use tandem_os::EventFlag;

use crate::event::Event;
use crate::ivshmem::IvshmemPeer;
use crate::peer::HostPeer;

pub(super) const CHANNEL: usize = tandem_rpmsg::CHANNEL as usize;
/// Zephyr's samples set the status without a doorbell, and ring a peer by a guess at its ID.
const ZEPHYR_POLL: Duration = Duration::from_millis(2);

pub(super) enum Doorbell {
    Mailbox(HostPeer),
    Ivshmem(IvshmemPeer),
}

impl Doorbell {
    pub(super) fn memory(&self) -> &Arc<SharedMemory> {
        match self {
            Self::Mailbox(peer) => peer.end().memory(),
            Self::Ivshmem(peer) => peer.client().memory(),
        }
    }

    pub(super) fn has_peer(&self) -> bool {
        match self {
            Self::Mailbox(peer) => peer.is_attached(),
            Self::Ivshmem(peer) => !peer.peers().is_empty(),
        }
    }

    /// Errors are ignored: they only mean that the peer has left, and then nobody needs the ring.
    pub(super) fn ring(&self) {
        match self {
            Self::Mailbox(peer) => _ = peer.signal(Event::Data(CHANNEL)),
            Self::Ivshmem(peer) => peer.peers().into_iter().for_each(|id| _ = peer.ring(id, 0)),
        }
    }

    /// Waits for a doorbell, for a change of the link, or for `stop`. It may return sooner.
    pub(super) fn wait(&self, stop: &EventFlag) {
        let (flags, deadline) = match self {
            Self::Mailbox(peer) => {
                let data = peer.end().incoming(tandem_link::Event::Data(CHANNEL));
                (vec![data.clone(), peer.has_changed().clone()], None)
            }
            Self::Ivshmem(peer) => (
                Vec::from_iter(peer.client().doorbell(peer.id(), 0)),
                crate::stop::deadline_after(ZEPHYR_POLL),
            ),
        };
        EventFlag::wait_for_any(flags.iter().map(|it| &**it).chain([stop]), deadline);
        flags.iter().for_each(|flag| _ = flag.take());
    }
}

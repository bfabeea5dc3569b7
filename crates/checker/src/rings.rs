//! rpmsg's two vrings, as one end uses them: its messages, and its mistakes.

use tandem_rpmsg::{BUFFER_SIZE, Message, RingLayout, Role, read_message};
use tandem_spec::FindingKind;

use crate::mistake::Mistake;
use crate::services::Services;
use crate::table::Table;
use crate::vring::{Change, Read, Vring, index, number};

/// How often to read a ring that moves while it is read.
const TRIES: usize = 4;

/// The rings from one set-up by the host to the next.
#[derive(Clone)]
struct Session {
    /// Ring 0 carries messages to the host, and ring 1 to the remote.
    rings: [Vring; 2],
    /// The index of our outgoing ring at our last doorbell.
    kicked: u16,
    /// The most buffers that the host has offered for its messages at one time.
    offered_at_once: u16,
}

/// One end's view, for one boot.
#[derive(Clone)]
pub struct Rings {
    memory_size: usize,
    pub(crate) table: Table,
    pub(crate) role: Option<Role>,
    session: Option<Session>,
    services: Services,
    mistakes: Vec<Mistake>,
}

impl Rings {
    /// `loaded_table` is the offset of the resource table in firmware that its host has loaded.
    /// Without a `role`, the first doorbell tells it: a remote rings before the rings are set up.
    pub fn new(memory_size: usize, loaded_table: Option<usize>, role: Option<Role>) -> Self {
        Self {
            memory_size,
            table: Table { loaded_at: loaded_table },
            role,
            session: None,
            services: Services::default(),
            mistakes: Vec::new(),
        }
    }

    /// Call at each doorbell, with whether this end rings it. Returns the new messages, each with
    /// whether this end has sent it.
    pub fn see_doorbell(&mut self, read: Read, is_own: bool) -> Vec<(bool, Message)> {
        if self.role.is_none() && is_own && self.table.device(read).is_some() {
            self.role =
                Some(if self.table.rings(read).is_some() { Role::Host } else { Role::Remote });
        }
        let messages = self.look(read);
        if let (true, Some(index), Some(session)) =
            (is_own, self.own_index(read), &mut self.session)
        {
            session.kicked = index;
        }
        messages
    }

    /// The peer has come or gone, so the rings will be set up anew.
    pub fn see_peer_change(&mut self) {
        self.session = None;
    }

    /// Whether the link is in use for rpmsg.
    pub fn is_connected(&self) -> bool {
        self.session.is_some()
    }

    /// This end's mistakes since the last call.
    pub fn take_mistakes(&mut self) -> Vec<Mistake> {
        std::mem::take(&mut self.mistakes)
    }

    /// Call when this end will do nothing more by itself. It is a mistake if a message of its own
    /// lies unread, and has had no doorbell although its reader wants one.
    pub fn check_kicked(&mut self, read: Read) {
        self.look(read);
        let (Some(index), Some(Session { rings, kicked, offered_at_once })) =
            (self.own_index(read), &self.session)
        else {
            return;
        };
        let outstanding = |ring: &Vring| ring.offered.wrapping_sub(ring.returned);
        let (ring, is_unread, readers_flags) = match self.role {
            Some(Role::Host) => (1, outstanding(&rings[1]) > 0, rings[1].layout.used),
            _ => (0, outstanding(&rings[0]) < *offered_at_once, rings[0].layout.available),
        };
        if index != *kicked && is_unread && number::<2>(read, readers_flags) == Some(0) {
            self.blame(ring, "a message is left without a kick", None);
        }
    }

    /// A message in words, such as `0x400 -> 0x500 (rpmsg-raw), 5 bytes "hello"`.
    pub fn describe(&self, message: &Message) -> String {
        self.services.describe(message)
    }

    fn look(&mut self, read: Read) -> Vec<(bool, Message)> {
        let (Some(layouts), Some(_)) = (self.table.rings(read), self.role) else {
            self.session = None;
            return Vec::new();
        };
        let old = self.session.take().filter(|it| !it.is_over(read, layouts));
        let is_new = old.is_none();
        let mut session = old.unwrap_or(Session {
            rings: layouts.map(Vring::new),
            kicked: 0,
            offered_at_once: 0,
        });
        let changes = session
            .rings
            .each_mut()
            .map(|ring| (0..TRIES).find_map(|_| ring.look(read, self.memory_size)));
        // What looks wrong while the host sets the rings up anew is no mistake.
        if self.table.rings(read) != Some(layouts) {
            return Vec::new();
        }
        let [to_host, _] = &session.rings;
        session.offered_at_once =
            session.offered_at_once.max(to_host.offered.wrapping_sub(to_host.returned));
        // Rings that carry messages before this end's first look are left from an earlier boot of it.
        let own =
            if self.role == Some(Role::Host) { session.rings[1].offered } else { to_host.returned };
        if is_new && own > 1 {
            session.kicked = own;
        }
        self.session = Some(session);
        let mut messages = Vec::new();
        for (ring, changes) in changes.into_iter().enumerate() {
            for (by, change) in changes.unwrap_or_default() {
                let is_own = Some(by) == self.role;
                match change {
                    Change::Gave(offset) if by == [Role::Remote, Role::Host][ring] => {
                        if let Ok(message) = read_message(read, offset, BUFFER_SIZE) {
                            self.services.see(&message);
                            messages.push((is_own, message));
                        }
                    }
                    Change::Violation(what, detail) if is_own => {
                        self.blame(ring, what, Some(detail))
                    }
                    _ => {}
                }
            }
        }
        messages
    }

    fn blame(&mut self, ring: usize, what: &str, detail: Option<String>) {
        let message = format!("{what} on rpmsg's ring to the {}", ["host", "remote"][ring]);
        if self.mistakes.iter().all(|it| it.message != message) {
            self.mistakes.push(Mistake { kind: FindingKind::Vring, message, detail });
        }
    }

    fn own_index(&self, read: Read) -> Option<u16> {
        let [to_host, to_remote] = &self.session.as_ref()?.rings;
        let ring =
            if self.role? == Role::Host { to_remote.layout.available } else { to_host.layout.used };
        index(read, ring)
    }
}

impl Session {
    /// Whether the host has moved the rings, or emptied them.
    fn is_over(&self, read: Read, layouts: [RingLayout; 2]) -> bool {
        let is_emptied = |ring: &Vring| {
            // An index that wraps is 0 too, but comes from just below.
            (1..1 << 15).contains(&ring.returned) && index(read, ring.layout.used) == Some(0)
        };
        self.rings.each_ref().map(|it| it.layout) != layouts || self.rings.iter().any(is_emptied)
    }
}

//! A guest's ends of its links. They outlive each boot, which only borrows them.

use std::sync::Arc;

use tandem_devices::mailbox::RemoteRole;
use tandem_devices::stream::Stream;
use tandem_link::ivshmem::Connection;
use tandem_link::{End, Membership};
use tandem_machine::{BootResources, MailboxEnd};
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind};

use super::instruments::Instruments;
use super::limits::Limits;
use super::links::Links;
use super::remote::Remote;
use crate::ivshmem::Ivshmem;
use crate::link::Link;

struct Mailbox {
    link: Link,
    end: Arc<End>,
    /// `None` in the middle of a restart.
    membership: Option<Membership>,
    /// The remote processor at the other end.
    remote: Option<Arc<Remote>>,
}

/// Dropping this leaves the links.
pub(super) struct Ends {
    mailboxes: Vec<Mailbox>,
    ivshmem: Vec<(Ivshmem, Connection)>,
}

impl Ends {
    pub(super) fn join(
        links: Links,
        remotes: Vec<(Link, Arc<Remote>)>,
        limits: &Limits,
    ) -> Result<Self, Error> {
        let mut ends = Self { mailboxes: Vec::new(), ivshmem: Vec::new() };
        let remotes = remotes.into_iter().map(|(link, remote)| (link, Some(remote)));
        for (link, remote) in links.mailboxes.into_iter().map(|it| (it, None)).chain(remotes) {
            let membership = limits.join(&link.place, |deadline| link.join(deadline))?;
            let end = Arc::clone(&membership);
            ends.mailboxes.push(Mailbox { link, end, membership: Some(membership), remote });
        }
        for device in links.ivshmem {
            let connection = limits.join(&device.place, |deadline| device.join(deadline))?;
            ends.ivshmem.push((device, connection));
        }
        Ok(ends)
    }

    pub(super) fn lend(&self, console: Arc<Stream>, instruments: &Instruments) -> BootResources {
        instruments.diagnostics.begin_boot();
        let mailbox = |(Mailbox { link, end, remote, .. }, slot): (&Mailbox, _)| {
            let of_remote = remote.as_ref().map(|it| &*it.instruments);
            MailboxEnd {
                end: end.clone(),
                mode: link.mode,
                role: remote.clone().map_or(RemoteRole::None, |it| RemoteRole::Host(it)),
                observers: instruments.watch_mailbox(slot, link, end, of_remote),
            }
        };
        let ivshmem = |((device, client), slot): (&(Ivshmem, Connection), _)| {
            (Arc::clone(client), device.mode, instruments.watch_ivshmem(slot, device, client))
        };
        let mailboxes = self.mailboxes.iter().zip(0..).map(mailbox).collect();
        let ivshmem = self.ivshmem.iter().zip(self.mailboxes.len()..).map(ivshmem).collect();
        BootResources { console, mailboxes, ivshmem, hooks: instruments.hooks() }
    }

    /// The flags that tell of news on the links that have had no peer yet; none once all have had
    /// one. Fails if a link can never get one.
    pub(super) fn awaited_peers(&self) -> Result<Vec<&EventFlag>, Error> {
        // A remote processor comes only when the guest starts it.
        let mailboxes = self.mailboxes.iter().filter(|it| it.remote.is_none());
        let mailboxes = mailboxes.map(|mailbox| mailbox.end.met());
        let mut flags = Vec::from_iter(mailboxes.filter(|met| !met.is_raised()));
        for (device, client) in &self.ivshmem {
            // Read this first, so that a peer which came just before the server's end counts.
            let is_disconnected = client.disconnected().is_raised();
            if client.met().is_raised() {
                continue;
            }
            if is_disconnected {
                let why = "the ivshmem server went away before a peer came";
                return Err(Error::new(ErrorKind::Link, why).about(&device.place));
            }
            flags.extend([client.met(), client.disconnected()]);
        }
        Ok(flags)
    }

    /// The first half of a restart. An end that has no peer stays on its link for now, or a
    /// newcomer would find the place empty and make a new link there.
    pub(super) fn leave(&mut self) {
        for mailbox in self.mailboxes.iter_mut().filter(|it| it.end.peer().attached) {
            mailbox.membership = None;
        }
    }

    /// The second half. The old boot must be gone.
    pub(super) fn rejoin(&mut self, limits: &Limits) -> Result<(), Error> {
        for Mailbox { link, end, membership, .. } in &mut self.mailboxes {
            *membership = None;
            let rejoined = limits.join(&link.place, |deadline| link.rejoin(end, deadline))?;
            *end = Arc::clone(membership.insert(rejoined));
        }
        for (device, connection) in &mut self.ivshmem {
            if !limits.join(&device.place, |deadline| connection.restart(deadline))? {
                *connection = limits.join(&device.place, |deadline| device.join(deadline))?;
            }
        }
        Ok(())
    }
}

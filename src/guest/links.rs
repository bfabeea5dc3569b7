//! The links that a guest is given, before it joins them.

use std::os::unix::fs::MetadataExt;

use tandem_link::{SharedMemory, ivshmem};
use tandem_sandbox::Grant;
use tandem_spec::{Error, ErrorKind, Mode};

use crate::ivshmem::{Ivshmem, Server};
use crate::link::{Link, Place};

/// Mailboxes and ivshmem devices together.
const MAX_LINKS: usize = 16;

/// The links of one guest, each kind in the order of its PCI slots.
#[derive(Clone, Debug, Default)]
pub(crate) struct Links {
    pub(crate) mailboxes: Vec<Link>,
    pub(crate) ivshmem: Vec<Ivshmem>,
}

impl Links {
    pub(crate) fn count(&self) -> usize {
        self.mailboxes.len() + self.ivshmem.len()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let sizes = self.mailboxes.iter().filter_map(|link| link.request.shm_size);
        let vectors = self.ivshmem.iter().map(|device| ivshmem::check_vectors(device.vectors));
        let mut checks = sizes.map(tandem_link::check_shm_size).chain(vectors);
        checks.try_for_each(|check| check.map_err(|why| Error::from_cause(ErrorKind::Config, why)))
    }

    /// In the order of the slots, with the links of `remotes`. A link without a name has an empty one.
    pub(super) fn names(&self, remotes: &[Link]) -> Vec<String> {
        let mailboxes = self.mailboxes.iter().chain(remotes).map(|link| match &link.place {
            Place::Local(_, Some(name)) => name.clone(),
            _ => String::new(),
        });
        let ivshmem = self.ivshmem.iter().map(|device| match &device.place {
            Server::Connected(name, _) => name.clone(),
            Server::Socket(_) => String::new(),
        });
        mailboxes.chain(ivshmem).collect()
    }

    /// The first that another process can join.
    pub(crate) fn first_socket(&self) -> Option<String> {
        let mailbox = self.mailboxes.iter().find(|it| matches!(it.place, Place::Socket(_)));
        let ivshmem = self.ivshmem.iter().find(|it| matches!(it.place, Server::Socket(_)));
        mailbox.map(|it| it.place.to_string()).or(ivshmem.map(|it| it.place.to_string()))
    }

    pub(super) fn modes(&self) -> impl Iterator<Item = Mode> {
        self.mailboxes.iter().map(|it| it.mode).chain(self.ivshmem.iter().map(|it| it.mode))
    }

    /// What joining them needs in a sandbox.
    pub(super) fn grants(&self) -> impl Iterator<Item = Grant> {
        self.mailboxes.iter().filter_map(Link::grant).chain(self.ivshmem.iter().map(Ivshmem::grant))
    }
}

pub(crate) fn check_link_count(count: usize) -> Result<(), Error> {
    if count > MAX_LINKS {
        return Err(Error::config(format!("a guest has at most {MAX_LINKS} links, not {count}")));
    }
    Ok(())
}

/// A number that is the same at each end of the link that has `memory`, also in another process.
pub(crate) fn link_id(memory: &SharedMemory) -> u64 {
    memory.file().metadata().map_or(0, |it| it.ino())
}

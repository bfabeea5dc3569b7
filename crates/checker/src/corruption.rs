//! The writes by which an injected fault corrupts the ring that an end reads.

use tandem_rpmsg::{RingLayout, Role};

use crate::rings::Rings;
use crate::vring::{Read, index, number};

impl Rings {
    /// Where to write what, so that the index of the ring that this end reads runs far ahead. `None`
    /// while the rings are not set up.
    pub fn corrupt_index(&self, read: Read) -> Option<(usize, Vec<u8>)> {
        let (_, at, index) = self.incoming(read)?;
        Some((at + RingLayout::INDEX, index.wrapping_add(0x4000).to_le_bytes().into()))
    }

    /// The same for that ring's newest entry. For a remote, its descriptor then lies outside any
    /// memory. A host keeps its own copy of the descriptors, so for it the entry names none.
    pub fn corrupt_descriptor(&self, read: Read) -> Option<(usize, Vec<u8>)> {
        let (layout, _, index) = self.incoming(read)?;
        let newest = index.wrapping_sub(1);
        if self.role? == Role::Host {
            return Some((layout.used_entry(newest), u32::MAX.to_le_bytes().into()));
        }
        let id = number::<2>(read, layout.available_entry(newest))?;
        let id = id.try_into().ok().filter(|&id| id < layout.size)?;
        Some((layout.descriptor(id), vec![0xff; 12]))
    }

    /// The ring of the messages for this end, the part of it that the peer writes, and its index there.
    fn incoming(&self, read: Read) -> Option<(RingLayout, usize, u16)> {
        let [to_host, to_remote] = self.table.rings(read)?;
        let (layout, at) = match self.role? {
            Role::Host => (to_host, to_host.used),
            Role::Remote => (to_remote, to_remote.available),
        };
        Some((layout, at, index(read, at)?))
    }
}

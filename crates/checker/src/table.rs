//! Finds rpmsg's rings through the resource table.

use tandem_rpmsg::RingLayout;
use tandem_rpmsg::table::{self, DRIVER_OK, Device};

use crate::vring::{Read, number};

#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// Its offset in firmware that the host has loaded. Otherwise it is published at 0.
    pub(crate) loaded_at: Option<usize>,
}

impl Table {
    /// The entry for rpmsg. Entries that cannot be read are skipped.
    pub(crate) fn device(self, read: Read) -> Option<Device> {
        let start = self.loaded_at.unwrap_or(0);
        if !table::is_at(read, start) {
            return None;
        }
        Device::all(read, start).ok()?.flatten().next()
    }

    /// The rings to the host and to the remote. `None` unless the host has set them up.
    pub(crate) fn rings(self, read: Read) -> Option<[RingLayout; 2]> {
        let device = self.device(read)?;
        let is_taken = self.loaded_at.is_some() || table::is_taken(read);
        if !is_taken || number::<1>(read, device.status())? & usize::from(DRIVER_OK) == 0 {
            return None;
        }
        let ring = |index| device.ring(read, index).and_then(RingLayout::new).ok();
        Some([ring(0)?, ring(1)?])
    }
}

//! A host folder in a guest.

use std::path::PathBuf;

use tandem_spec::ShareSpec;

/// A host folder that a Linux guest mounts over virtio-9p.
///
/// No path or symbolic link leads out of it. The guest acts with this process's rights, but cannot
/// make symbolic links, devices or set-uid files there, nor open devices and FIFOs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Share(pub(crate) ShareSpec);

impl Share {
    /// Shares `folder` for reading and writing, at the path that it has on the host.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self(ShareSpec { folder: folder.into(), mount_point: None, read_only: false })
    }

    /// Mounts it at this absolute path in the guest.
    pub fn at(mut self, mount_point: impl Into<PathBuf>) -> Self {
        self.0.mount_point = Some(mount_point.into());
        self
    }

    /// Refuses every change, also if the guest mounts it again for writing.
    pub fn read_only(mut self) -> Self {
        self.0.read_only = true;
        self
    }
}

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};

use crate::Error;

/// It must fit the device's configuration space, and a line.
const LONGEST_MOUNT_POINT: usize = 1024;

/// A host folder for the guest to mount.
#[derive(Clone, Debug)]
pub struct ShareConfig {
    /// On the host.
    pub folder: PathBuf,
    /// In the guest; by default the folder's own path.
    pub mount_point: Option<PathBuf>,
    /// Enforced by the host.
    pub read_only: bool,
}

impl ShareConfig {
    /// The same share, checked, with a canonical folder and a mount point.
    pub(crate) fn resolve(&self) -> Result<Self, Error> {
        let refuse = |why: &dyn std::fmt::Display| {
            Error::Config(format!("cannot share {}: {why}", self.folder.display()))
        };
        let folder = self.folder.canonicalize().map_err(|error| refuse(&error))?;
        folder.read_dir().map_err(|error| refuse(&error))?;
        let own_path = || std::path::absolute(&self.folder).ok().filter(|path| is_plain(path));
        let at = self.mount_point.clone().or_else(own_path).unwrap_or_else(|| folder.clone());
        let bytes = at.as_os_str().as_bytes();
        if !is_plain(&at)
            || bytes.len() > LONGEST_MOUNT_POINT
            || bytes.iter().any(u8::is_ascii_control)
        {
            return Err(refuse(&format!(
                "{at:?} is no mount point; name an absolute path below /, of at most {LONGEST_MOUNT_POINT} bytes"
            )));
        }
        Ok(Self { folder, mount_point: Some(at), read_only: self.read_only })
    }

    /// The guest's init reads the order, the mode and the mount point from this.
    pub(crate) fn tag(&self, index: usize) -> Vec<u8> {
        let mode = if self.read_only { "ro" } else { "rw" };
        let at = self.mount_point.as_ref().unwrap_or(&self.folder);
        [format!("{index}:{mode}:").as_bytes(), at.as_os_str().as_bytes()].concat()
    }
}

fn is_plain(path: &std::path::Path) -> bool {
    path.is_absolute()
        && path.parent().is_some()
        && path.components().all(|it| it != Component::ParentDir)
}

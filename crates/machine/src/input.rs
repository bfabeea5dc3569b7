//! The files that a guest boots from.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tandem_devices::ram::Ram;
use tandem_spec::{Error, ErrorKind};
use vm_memory::{Bytes, GuestAddress};

type Problem = Box<dyn std::error::Error + Send + Sync>;

/// A regular file that is not empty.
pub(crate) struct Input {
    /// "kernel", "initrd", "module" or "firmware".
    role: &'static str,
    path: PathBuf,
    pub(crate) file: File,
    pub(crate) size: u64,
    modified: Option<SystemTime>,
}

impl Input {
    pub(crate) fn open(role: &'static str, path: &Path) -> Result<Self, Error> {
        let refuse = |problem: Problem| cannot_load(role, path, problem);
        // This is asked before the open, which a sandbox would refuse with a less helpful reason.
        if path.is_dir() {
            return Err(refuse("it is a directory".into()));
        }
        // Opening a FIFO would otherwise wait for a writer.
        let opened = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
        let file = opened.map_err(|error| refuse(error.into()))?;
        let metadata = file.metadata().map_err(|error| refuse(error.into()))?;
        let modified = metadata.modified().ok();
        match metadata.len() {
            _ if !metadata.is_file() => Err(refuse("it is not a regular file".into())),
            0 => Err(refuse("it is empty".into())),
            size => Ok(Self { role, path: path.into(), file, size, modified }),
        }
    }

    pub(crate) fn refuse(&self, problem: impl Into<Problem>) -> Error {
        cannot_load(self.role, &self.path, problem.into())
    }

    /// The file's headers were read once. Under those, other content would load as garbage.
    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        let is_same =
            |now: Metadata| (now.len(), now.modified().ok()) == (self.size, self.modified);
        if is_same(self.file.metadata().map_err(|error| self.refuse(error))?) {
            return Ok(());
        }
        Err(self
            .refuse("it was overwritten after the guest's start; start Tandem again to boot it"))
    }

    /// Copies `size` bytes from `offset` on into the guest.
    pub(crate) fn copy(&self, offset: u64, size: u64, ram: &Ram, to: u64) -> Result<(), Error> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(offset)).map_err(|error| self.refuse(error))?;
        // One read moves 2 GiB at most.
        for done in (0..size).step_by(1 << 30) {
            let count = usize::try_from((size - done).min(1 << 30)).map_err(|e| self.refuse(e))?;
            ram.read_exact_volatile_from(GuestAddress(to + done), &mut file, count)
                .map_err(|error| self.refuse(error))?;
        }
        Ok(())
    }
}

fn cannot_load(role: &str, path: &Path, problem: Problem) -> Error {
    let subject = format!("cannot load the {role} {}", path.display());
    Error::from_cause(ErrorKind::Image, problem).about(subject)
}

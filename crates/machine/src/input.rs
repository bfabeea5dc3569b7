//! The files that a user hands in.

use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::Error;

/// A regular file that is not empty.
pub(crate) struct Input {
    role: &'static str,
    path: PathBuf,
    pub(crate) file: File,
    pub(crate) size: u64,
}

impl Input {
    pub(crate) fn open(role: &'static str, path: &Path) -> Result<Self, Error> {
        let refuse = |problem: String| Error::Input { role, path: path.into(), problem };
        // Before the open, which a sandbox would refuse with a worse reason.
        if path.is_dir() {
            return Err(refuse("it is a directory".into()));
        }
        // Opening a FIFO would otherwise wait for a writer.
        let opened = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
        let file = opened.map_err(|error| refuse(error.to_string()))?;
        let metadata = file.metadata().map_err(|error| refuse(error.to_string()))?;
        let problem = match metadata.len() {
            _ if !metadata.is_file() => "it is not a regular file",
            0 => "it is empty",
            size => return Ok(Self { role, path: path.into(), file, size }),
        };
        Err(refuse(problem.into()))
    }

    pub(crate) fn refuse(&self, problem: impl Display) -> Error {
        Error::Input { role: self.role, path: self.path.clone(), problem: problem.to_string() }
    }

    /// Copies `size` bytes from `offset` on into the guest.
    pub(crate) fn copy(
        &self,
        offset: u64,
        size: u64,
        ram: &GuestMemoryMmap,
        to: u64,
    ) -> Result<(), Error> {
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

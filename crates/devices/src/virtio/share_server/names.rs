//! The requests that add, move and remove the entries of directories.

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::ShareServer;
use super::wire::{Fields, Reply};

const REMOVE_DIRECTORY: u32 = 0x200;

impl ShareServer {
    pub(super) fn mkdir(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        let (parent, name) = (self.node(request.u32()?)?, request.name()?);
        let directory = parent.make_directory(name, Mode::from_raw_mode(request.u32()?))?;
        reply.qid(directory.qid(&self.root));
        Ok(())
    }

    /// Makes a regular file, and refuses devices, FIFOs and sockets.
    pub(super) fn mknod(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        let (parent, name, mode) = (self.node(request.u32()?)?, request.name()?, request.u32()?);
        if FileType::from_raw_mode(mode) != FileType::RegularFile {
            return Err(Errno::PERM);
        }
        let file = parent.create(name, OFlags::EXCL, Mode::from_raw_mode(mode))?;
        reply.qid(file.qid(&self.root));
        Ok(())
    }

    pub(super) fn link(&self, request: &mut Fields) -> Result<()> {
        let (parent, file) = (self.node(request.u32()?)?, self.node(request.u32()?)?);
        // The flag follows the link in /proc, and no further.
        let name = request.name()?.bytes();
        fs::linkat(fs::CWD, file.proc_path(), parent, name, AtFlags::SYMLINK_FOLLOW)
    }

    pub(super) fn renameat(&self, request: &mut Fields) -> Result<()> {
        let (old_parent, old_name) = (self.node(request.u32()?)?, request.name()?);
        let (new_parent, new_name) = (self.node(request.u32()?)?, request.name()?);
        fs::renameat(old_parent, old_name.bytes(), new_parent, new_name.bytes())
    }

    pub(super) fn unlinkat(&self, request: &mut Fields) -> Result<()> {
        let (parent, name) = (self.node(request.u32()?)?, request.name()?);
        let is_directory = request.u32()? & REMOVE_DIRECTORY != 0;
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(parent, name.bytes(), flags)
    }
}

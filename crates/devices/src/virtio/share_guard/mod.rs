//! Keeps a 9P2000.L client within its folder.
//!
//! The `p9` server never follows a symbolic link, but it relies on a chroot for the rest. It
//! accepts `..` and slashes in names, opens devices and FIFOs, looks its root up by path at each
//! attach, and has neither a read-only mode nor a limit on open files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

const ERROR: u8 = 7;
const STATFS: u8 = 8;
const OPEN: u8 = 12;
const CREATE: u8 = 14;
const READLINK: u8 = 22;
const GETATTR: u8 = 24;
const SETATTR: u8 = 26;
const READDIR: u8 = 40;
const FSYNC: u8 = 50;
const LOCK: u8 = 52;
const GETLOCK: u8 = 54;
const LINK: u8 = 70;
const MKDIR: u8 = 72;
const RENAMEAT: u8 = 74;
const UNLINKAT: u8 = 76;
const VERSION: u8 = 100;
const ATTACH: u8 = 104;
const FLUSH: u8 = 108;
const WALK: u8 = 110;
const READ: u8 = 116;
const WRITE: u8 = 118;
const CLUNK: u8 = 120;

const EPERM: u32 = 1;
const EACCES: u32 = 13;
const EINVAL: u32 = 22;
const EMFILE: u32 = 24;
const EROFS: u32 = 30;
const EOPNOTSUPP: u32 = 95;

/// The limit on fids, the client's file handles. Each holds one or two host descriptors.
const MAX_FIDS: usize = 16_384;

/// The open flags that can change a file: the access mode, O_CREAT and O_TRUNC.
const OPENS_TO_CHANGE: u32 = 0o1103;
const SETS_MODE: u32 = 1;
const SET_UID_OR_GID: u32 = 0o6000;
const FILE_TYPE: u32 = 0o170_000;
const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

/// A result whose error is the errno to send to the client.
type Checked<T = ()> = Result<T, u32>;

/// The part of a 9P message that has not been parsed yet.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn array<const N: usize>(&mut self) -> Checked<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or(EINVAL)?;
        self.0 = rest;
        Ok(*field)
    }

    /// Consumes the header, and returns the message type.
    fn kind(&mut self) -> Checked<u8> {
        self.array().map(|[_, _, _, _, kind, _, _]| kind)
    }

    fn number(&mut self) -> Checked<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Consumes a name, and refuses it if it is `..` or contains a slash.
    fn name(&mut self) -> Checked {
        let length = u16::from_le_bytes(self.array()?).into();
        let name = self.0.split_off(..length).ok_or(EINVAL)?;
        if name == b".." || name.contains(&b'/') { Err(EACCES) } else { Ok(()) }
    }

    fn fid_and_name(&mut self) -> Checked {
        self.number().and_then(|_| self.name())
    }
}

/// The server of one share.
pub struct GuardedServer {
    server: p9::Server,
    /// Keeps the root open, so that it is found by descriptor and not by path. Through another
    /// share, the guest may be able to rename a folder above it.
    _root: File,
    read_only: bool,
    /// The client's handles on files.
    fids: BTreeSet<u32>,
    max_fids: usize,
}

impl GuardedServer {
    /// Serves the folder that is at `folder` now, even if it is moved later.
    pub fn new(folder: &Path, read_only: bool) -> io::Result<Self> {
        let root = File::open(folder)?;
        let path = format!("/proc/self/fd/{}/.", root.as_raw_fd());
        let server = p9::Server::new(Path::new(&path), Default::default(), Default::default())?;
        Ok(Self { server, _root: root, read_only, fids: BTreeSet::new(), max_fids: MAX_FIDS })
    }

    /// Returns the reply to one request. A malformed or forbidden request gets an error reply.
    pub fn answer(&mut self, message: &[u8]) -> Vec<u8> {
        self.check(message).and_then(|()| self.forward_and_track_fids(message)).unwrap_or_else(
            |errno| {
                let tag = message.get(5..7).unwrap_or(&[0xff; 2]);
                [&[11, 0, 0, 0, ERROR], tag, &errno.to_le_bytes()].concat()
            },
        )
    }

    /// Forwards `message` to the server, and keeps `fids` in step with the server's own table.
    fn forward_and_track_fids(&mut self, message: &[u8]) -> Checked<Vec<u8>> {
        let mut fields = Fields(message);
        let (kind, fid) = (fields.kind()?, fields.number());
        let new_fid = match kind {
            ATTACH => Some(fid?),
            WALK => Some(fields.number()?),
            _ => None,
        };
        if new_fid.is_some_and(|it| !self.fids.contains(&it)) && self.fids.len() >= self.max_fids {
            return Err(EMFILE);
        }
        let reply = self.forward(message)?;
        let mut answer = Fields(&reply);
        match kind {
            _ if answer.kind()? == ERROR => {}
            // A walk that resolves only some of its names creates no fid.
            WALK if answer.array::<2>() != fields.array() => {}
            ATTACH | WALK => self.fids.extend(new_fid),
            CLUNK => _ = self.fids.remove(&fid?),
            VERSION => self.fids.clear(),
            _ => {}
        }
        Ok(reply)
    }

    fn forward(&mut self, mut message: &[u8]) -> Checked<Vec<u8>> {
        let mut reply = Vec::new();
        self.server.handle_message(&mut message, &mut reply).map_or(Err(EINVAL), |()| Ok(reply))
    }

    fn check(&mut self, message: &[u8]) -> Checked {
        let mut fields = Fields(message);
        match fields.kind()? {
            VERSION | ATTACH | FLUSH | CLUNK | STATFS | GETATTR | READLINK | READDIR | READ
            | FSYNC | LOCK | GETLOCK => Ok(()),
            WALK => {
                let [.., low, high] = fields.array::<10>()?;
                (0..u16::from_le_bytes([low, high])).try_for_each(|_| fields.name())
            }
            OPEN => {
                let (fid, flags) = (fields.number()?, fields.number()?);
                if self.read_only && flags & OPENS_TO_CHANGE != 0 {
                    return Err(EROFS);
                }
                self.check_file_type(fid).map(drop)
            }
            WRITE | CREATE | MKDIR | LINK | RENAMEAT | UNLINKAT | SETATTR if self.read_only => {
                Err(EROFS)
            }
            WRITE => Ok(()),
            CREATE => {
                fields.fid_and_name()?;
                let (_flags, mode) = (fields.number()?, fields.number()?);
                refuse_setuid(mode)
            }
            MKDIR | UNLINKAT => fields.fid_and_name(),
            LINK => fields.number().and_then(|_| fields.fid_and_name()),
            RENAMEAT => fields.fid_and_name().and_then(|()| fields.fid_and_name()),
            SETATTR => {
                let (fid, which, mode) = (fields.number()?, fields.number()?, fields.number()?);
                let is_file = self.check_file_type(fid)? == REGULAR;
                if is_file && which & SETS_MODE != 0 { refuse_setuid(mode) } else { Ok(()) }
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    /// Returns the file type of `fid`, and refuses special files: a device node would give access
    /// outside the folder, and a FIFO would block the server.
    fn check_file_type(&mut self, fid: u32) -> Checked<u32> {
        let reply = self.forward(
            &[&[19, 0, 0, 0, GETATTR, 0, 0], &fid.to_le_bytes()[..], &[0xff; 8]].concat(),
        )?;
        // The header, the mask of valid fields and the qid come before the mode.
        let mode = Fields(reply.get(7 + 8 + 13..).ok_or(EINVAL)?).number()?;
        match mode & FILE_TYPE {
            kind @ (REGULAR | DIRECTORY | SYMLINK) => Ok(kind),
            _ => Err(EACCES),
        }
    }
}

/// A set-uid program would hand the VMM's rights to whoever runs it on the host.
fn refuse_setuid(mode: u32) -> Checked {
    if mode & SET_UID_OR_GID == 0 { Ok(()) } else { Err(EPERM) }
}

#[cfg(test)]
mod tests;

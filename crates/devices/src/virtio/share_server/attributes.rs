//! The requests that read and change a file's mode, owner, size and times.

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    Uid,
};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid};

use super::ShareServer;
use super::node::Node;
use super::symlinks::target_for_guest;
use super::wire::{Fields, Reply};

/// The fields of a getattr reply that `stat` gives: all but the birth time and two counters.
const BASIC_FIELDS: u64 = 0x7ff;

// The bits by which a setattr request says what to change.
pub(super) const SET_MODE: u32 = 1 << 0;
pub(super) const SET_UID: u32 = 1 << 1;
pub(super) const SET_GID: u32 = 1 << 2;
pub(super) const SET_SIZE: u32 = 1 << 3;
pub(super) const SET_ATIME: u32 = 1 << 4;
pub(super) const SET_MTIME: u32 = 1 << 5;
// Without these two, the time is set to the present.
pub(super) const ATIME_GIVEN: u32 = 1 << 7;
pub(super) const MTIME_GIVEN: u32 = 1 << 8;

/// The host's user or group IDs that the guest sees as 0. It runs as root, and programs such as git
/// distrust a folder of another user's.
#[derive(Clone, Copy)]
struct RootIds {
    /// The VMM's own, which new files get.
    own: u32,
    /// That of the shared folder. It differs where, say, a container's root runs in a user's checkout.
    folder: u32,
}

impl RootIds {
    fn to_guest(self, id: u32) -> u32 {
        if id == self.own || id == self.folder { 0 } else { id }
    }

    /// The ID to give a file that has `present` now, or `None` if the guest would see no change.
    fn to_host(self, wanted: u32, present: u32) -> Option<u32> {
        // To chown, -1 means no change.
        if wanted == self.to_guest(present) || wanted == u32::MAX {
            return None;
        }
        Some(if wanted == 0 { self.own } else { wanted })
    }
}

pub(super) struct Owners {
    users: RootIds,
    groups: RootIds,
}

impl Owners {
    pub(super) fn new(folder: &Stat) -> Self {
        Self {
            users: RootIds { own: geteuid().as_raw(), folder: folder.st_uid },
            groups: RootIds { own: getegid().as_raw(), folder: folder.st_gid },
        }
    }

    fn change(&self, node: &Node, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let stat = fs::fstat(node)?;
        let uid = uid.and_then(|it| self.users.to_host(it, stat.st_uid)).map(Uid::from_raw);
        let gid = gid.and_then(|it| self.groups.to_host(it, stat.st_gid)).map(Gid::from_raw);
        if uid.is_none() && gid.is_none() {
            return Ok(());
        }
        fs::chownat(node, c"", uid, gid, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
    }
}

impl ShareServer {
    pub(super) fn statfs(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        let stat = fs::fstatfs(self.node(request.u32()?)?)?;
        let narrow = |value| u32::try_from(value).unwrap_or(0);
        reply.u32(narrow(stat.f_type)).u32(narrow(stat.f_bsize));
        reply.u64(stat.f_blocks).u64(stat.f_bfree).u64(stat.f_bavail);
        let file_system_id = 0;
        reply.u64(stat.f_files).u64(stat.f_ffree).u64(file_system_id).u32(narrow(stat.f_namelen));
        Ok(())
    }

    pub(super) fn getattr(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        let node = self.node(request.u32()?)?;
        let (stat, Owners { users, groups }) = (fs::fstat(node)?, &self.owners);
        reply.u64(BASIC_FIELDS).qid(node.qid(&self.root)).u32(stat.st_mode);
        reply.u32(users.to_guest(stat.st_uid)).u32(groups.to_guest(stat.st_gid));
        reply.u64(stat.st_nlink).u64(stat.st_rdev);
        reply.u64(match node.file_type {
            FileType::Symlink => target_for_guest(node)?.len() as u64,
            _ => stat.st_size.cast_unsigned(),
        });
        reply.u64(stat.st_blksize.cast_unsigned()).u64(stat.st_blocks.cast_unsigned());
        reply.u64(stat.st_atime.cast_unsigned()).u64(stat.st_atime_nsec);
        reply.u64(stat.st_mtime.cast_unsigned()).u64(stat.st_mtime_nsec);
        reply.u64(stat.st_ctime.cast_unsigned()).u64(stat.st_ctime_nsec);
        // The birth time, the generation and the data version.
        reply.bytes(&[0; 32]);
        Ok(())
    }

    pub(super) fn setattr(&self, request: &mut Fields) -> Result<()> {
        let (fid, which) = (self.fid(request.u32()?)?, request.u32()?);
        let (mode, uid, gid) = (request.u32()?, request.u32()?, request.u32()?);
        let has = |bits| which & bits != 0;
        let size = request.u64()?;
        let times = Timestamps {
            last_access: time(request, has(SET_ATIME), has(ATIME_GIVEN))?,
            last_modification: time(request, has(SET_MTIME), has(MTIME_GIVEN))?,
        };
        let node = &*fid.node;
        // A special file's mode and owner decide who on the host may use what is behind it.
        if !matches!(
            node.file_type,
            FileType::RegularFile | FileType::Directory | FileType::Symlink
        ) {
            return Err(Errno::ACCESS);
        }

        if has(SET_UID | SET_GID) {
            self.owners.change(node, has(SET_UID).then_some(uid), has(SET_GID).then_some(gid))?;
        }
        if has(SET_MODE) {
            node.set_mode(Mode::from_raw_mode(mode))?;
        }
        if has(SET_SIZE) {
            // A file that is open for writing can be truncated whatever its mode is by now.
            if !fid.is_open || fs::fcntl_getfl(node)? & OFlags::RWMODE == OFlags::RDONLY {
                fs::ftruncate(node.open(OFlags::WRONLY)?, size)?;
            } else {
                fs::ftruncate(node, size)?;
            }
        }
        // Truncating has set the time already, and a writer who is not the owner could not set it.
        let sets_times =
            if has(SET_SIZE) { has(SET_ATIME | MTIME_GIVEN) } else { has(SET_ATIME | SET_MTIME) };
        if sets_times {
            fs::utimensat(fs::CWD, node.proc_path(), &times, AtFlags::empty())?;
        }
        Ok(())
    }
}

/// Parses one of a setattr request's times into the form that `utimensat` takes.
fn time(request: &mut Fields, is_set: bool, is_given: bool) -> Result<Timespec> {
    let (seconds, nanoseconds) = (request.u64()?.cast_signed(), request.u64()?.cast_signed());
    Ok(match (is_set, is_given) {
        (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        (true, false) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        (true, true) => Timespec { tv_sec: seconds, tv_nsec: nanoseconds },
    })
}

#[cfg(test)]
mod tests {
    use super::RootIds;

    #[test]
    fn the_user_and_the_folders_owner_are_root_in_the_guest() {
        let ids = RootIds { own: 1000, folder: 1001 };
        assert_eq!([0, 1000, 1001, 7].map(|id| ids.to_guest(id)), [0, 0, 0, 7]);
        assert_eq!(
            [1000, 1001, 7].map(|present| ids.to_host(0, present)),
            [None, None, Some(1000)]
        );
        assert_eq!([7, u32::MAX].map(|wanted| ids.to_host(wanted, 1000)), [Some(7), None]);
    }
}

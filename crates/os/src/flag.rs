//! An eventfd used as a flag.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::ReadWriteFlags;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{Context, OsError};
use crate::poll::poll_until;

const ANON_INODE_FS_MAGIC: i64 = 0x0904_1934;

/// An eventfd used as a flag. An untrusted process may share its counter and its blocking mode.
#[derive(Debug)]
pub struct EventFlag(EventFd);

impl EventFlag {
    /// A flag that is not raised.
    pub fn new() -> Result<Self, OsError> {
        EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).map(Self).context("create an eventfd")
    }

    /// Takes over a descriptor. `None` if it is not an eventfd.
    pub fn adopt(fd: OwnedFd) -> Option<Self> {
        let is_eventfd = match std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())) {
            Ok(name) => name.as_os_str() == "anon_inode:[eventfd]",
            // Without /proc, this at least rules out files, pipes and sockets.
            Err(_) => rustix::fs::fstatfs(&fd).is_ok_and(|fs| fs.f_type == ANON_INODE_FS_MAGIC),
        };
        if !is_eventfd {
            return None;
        }
        // SAFETY: `fd` is open and gives up its ownership here.
        Some(Self(unsafe { EventFd::from_raw_fd(fd.into_raw_fd()) }))
    }

    /// Raises the flag. A hostile peer can make this block until the thread gets a POSIX signal, so
    /// do not call it while holding a lock.
    pub fn raise(&self) {
        // The write fails or blocks only if the counter is full, and then the flag is already
        // raised.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Lowers the flag and says whether it was raised. Never blocks.
    pub fn take(&self) -> bool {
        self.take_count() > 0
    }

    /// As [`Self::take`], but says how often it was raised.
    pub fn take_count(&self) -> u64 {
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        let read = rustix::io::preadv2(self, buffers, u64::MAX, ReadWriteFlags::NOWAIT);
        read.map_or(0, |_| u64::from_ne_bytes(count))
    }

    /// Whether the flag is raised. Consumes nothing.
    pub fn is_raised(&self) -> bool {
        Self::raised_among([self]) != 0
    }

    /// Bit `n` says whether the `n`th flag is raised, for the first 64. One system call; consumes nothing.
    pub fn raised_among<'a>(flags: impl IntoIterator<Item = &'a Self>) -> u64 {
        Self::wait_for_any(flags, Some(Instant::now()))
    }

    /// As [`Self::raised_among`], but waits for one until `deadline`.
    pub fn wait_for_any<'a>(
        flags: impl IntoIterator<Item = &'a Self>,
        deadline: Option<Instant>,
    ) -> u64 {
        let mut fds: Vec<_> = flags.into_iter().map(|s| PollFd::new(s, PollFlags::IN)).collect();
        // A poll of open descriptors fails only for lack of memory; nothing is consumed then.
        let _ = poll_until(&mut fds, deadline);
        let raised = |fd: &PollFd| u64::from(fd.revents().contains(PollFlags::IN));
        fds.iter().rev().fold(0, |bits, fd| bits << 1 | raised(fd))
    }

    /// The descriptor, in the type that KVM's wrappers take.
    pub fn eventfd(&self) -> &EventFd {
        &self.0
    }

    /// Whether this kernel can read an eventfd without waiting, whatever its blocking mode.
    pub fn host_is_supported() -> bool {
        // If no eventfd can be created, assume support. The next attempt reports the real error.
        Self::new().ok().is_none_or(|flag| {
            flag.raise();
            flag.take()
        })
    }
}

impl AsFd for EventFlag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.0` owns the descriptor and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raises_merge_and_looking_consumes_nothing() {
        let (quiet, flag) = (EventFlag::new().unwrap(), EventFlag::new().unwrap());
        flag.raise();
        flag.raise();
        assert_eq!(EventFlag::raised_among([&quiet, &flag, &quiet]), 0b010);
        assert!(flag.take());
        assert!(!flag.take());
    }

    #[test]
    fn take_returns_after_a_peer_made_the_descriptor_blocking() {
        let flag = EventFlag::new().unwrap();
        rustix::io::ioctl_fionbio(&flag, false).unwrap();
        assert!(!flag.take());
    }

    #[test]
    fn a_full_counter_is_a_raised_flag() {
        let flag = EventFlag::new().unwrap();
        flag.0.write(u64::MAX - 1).unwrap();
        flag.raise();
        assert!(flag.take());
    }
}

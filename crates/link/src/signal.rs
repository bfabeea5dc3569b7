use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, ReadWriteFlags};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::Error;

const ANON_INODE_FS_MAGIC: i64 = 0x0904_1934;

/// An eventfd used as a flag. An untrusted process may share its counter and its blocking mode.
#[derive(Debug)]
pub struct Signal(EventFd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> io::Result<Self> {
        EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).map(Self)
    }

    /// Takes over a descriptor, if it is an eventfd.
    pub fn adopt(fd: OwnedFd) -> Result<Self, Error> {
        let is_eventfd = match std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())) {
            Ok(name) => name.as_os_str() == "anon_inode:[eventfd]",
            // Without /proc, this at least rules out files, pipes and sockets.
            Err(_) => rustix::fs::fstatfs(&fd).is_ok_and(|fs| fs.f_type == ANON_INODE_FS_MAGIC),
        };
        if !is_eventfd {
            return Err(Error::Protocol("a descriptor is not an eventfd"));
        }
        // SAFETY: `fd` is open and gives up its ownership here.
        Ok(Self(unsafe { EventFd::from_raw_fd(fd.into_raw_fd()) }))
    }

    /// Raises the signal. A hostile peer can make this block until the thread gets a POSIX
    /// signal, so hold no lock.
    pub fn raise(&self) {
        // The write fails or waits only on a full counter, which is a raised signal.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Lowers the signal and says whether it was raised. Never blocks.
    pub fn take(&self) -> bool {
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        rustix::io::preadv2(self, buffers, u64::MAX, ReadWriteFlags::NOWAIT).is_ok()
    }

    /// Whether the signal is raised. Consumes nothing.
    pub fn is_raised(&self) -> bool {
        Self::raised_among([self]) != 0
    }

    /// Bit `n` says whether the `n`th signal is raised, for the first 64. One system call; consumes nothing.
    pub fn raised_among<'a>(signals: impl IntoIterator<Item = &'a Self>) -> u64 {
        Self::wait_for_any(signals, Some(Instant::now()))
    }

    /// As [`Self::raised_among`], but waits for one until `deadline`.
    pub fn wait_for_any<'a>(
        signals: impl IntoIterator<Item = &'a Self>,
        deadline: Option<Instant>,
    ) -> u64 {
        let mut fds: Vec<_> = signals.into_iter().map(|s| PollFd::new(s, PollFlags::IN)).collect();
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
        // A lack of descriptors is no lack of support, and the next eventfd will name it.
        Self::new().ok().is_none_or(|signal| {
            signal.raise();
            signal.take()
        })
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.0` owns the descriptor and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

/// As [`poll_until`], for one of `fds` to be readable.
pub(crate) fn await_readable<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> io::Result<()> {
    let fds = fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    poll_until(&mut Vec::from_iter(fds), deadline)
}

/// Polls until a descriptor is ready or `deadline` passes, through any POSIX signal.
pub(crate) fn poll_until(fds: &mut [PollFd], deadline: Option<Instant>) -> io::Result<()> {
    loop {
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        match rustix::event::poll(fds, timeout.as_ref()) {
            Err(Errno::INTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raises_merge_and_looking_consumes_nothing() {
        let (quiet, signal) = (Signal::new().unwrap(), Signal::new().unwrap());
        signal.raise();
        signal.raise();
        assert_eq!(Signal::raised_among([&quiet, &signal, &quiet]), 0b010);
        assert!(signal.take());
        assert!(!signal.take());
    }

    #[test]
    fn take_returns_after_a_peer_made_the_descriptor_blocking() {
        let signal = Signal::new().unwrap();
        rustix::io::ioctl_fionbio(&signal, false).unwrap();
        assert!(!signal.take());
    }

    #[test]
    fn a_full_counter_is_a_raised_signal() {
        let signal = Signal::new().unwrap();
        signal.0.write(u64::MAX - 1).unwrap();
        signal.raise();
        assert!(signal.take());
    }
}

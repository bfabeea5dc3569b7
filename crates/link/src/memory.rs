//! A link's shared memory, and the page that holds its message words.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{MemfdFlags, SealFlags, SeekFrom, seek};
use tandem_os::Context;
use tandem_spec::{ErrorKind, Side, Size};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::error::Error;
use crate::event::CHANNELS;
use crate::limits::{MAX_SHM_SIZE, MIN_SHM_SIZE};

/// The size of a mailbox's memory, unless an end asks for another.
pub(crate) const DEFAULT_SHM_SIZE: u64 = 2 << 20;
/// The same default as in QEMU's example server.
pub(crate) const DEFAULT_IVSHMEM_SIZE: u64 = 4 << 20;

/// With these seals, no process can resize the memfd or add a seal that forbids writing.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const TMPFS_MAGIC: i64 = 0x0102_1994;

/// Refuses a size that a link's shared memory cannot have.
pub fn check_shm_size(size: u64) -> Result<(), Error> {
    let fits = size.is_power_of_two() && (MIN_SHM_SIZE..=MAX_SHM_SIZE).contains(&size);
    if fits { Ok(()) } else { Err(Error::BadSize(size)) }
}

pub(crate) fn sealed_memfd(name: &str, size: u64) -> Result<OwnedFd, Error> {
    let action = "create the shared memory";
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let fd = rustix::fs::memfd_create(name, flags).context(action)?;
    rustix::fs::ftruncate(&fd, size).context(action)?;
    rustix::fs::fcntl_add_seals(&fd, SEALS).context(action)?;
    Ok(fd)
}

/// Opens or creates the memory file. One that is not empty keeps its content and its size.
pub fn open_memory(path: &Path, asked: Option<u64>) -> Result<File, Error> {
    asked.map(check_shm_size).transpose()?;
    let action = "open the memory file";
    let mut options = OpenOptions::new();
    let file =
        options.read(true).write(true).create(true).mode(0o600).open(path).context(action)?;
    match (file.metadata().context(action)?.len(), asked) {
        (0, _) => {
            file.set_len(asked.unwrap_or(DEFAULT_IVSHMEM_SIZE)).context("size the memory file")?
        }
        (file, Some(asked)) if asked != file => return Err(Error::FileSizeDiffers { file, asked }),
        (size, _) => check_shm_size(size)?,
    }
    Ok(file)
}

fn is_sealed(fd: impl AsFd) -> bool {
    // Refuse hugetlbfs: a peer could punch a hole there, and faulting the page back in can fail.
    rustix::fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SEALS))
        && rustix::fs::fstatfs(&fd).is_ok_and(|fs| fs.f_type == TMPFS_MAGIC)
}

/// A mapped file. A mailbox's is sealed against shrinking, so accessing it never raises SIGBUS.
#[derive(Debug)]
pub struct SharedMemory {
    file: Arc<File>,
    mapping: MmapRegion,
}

impl SharedMemory {
    pub(crate) fn create(name: &str, size: u64) -> Result<Self, Error> {
        Self::adopt(sealed_memfd(name, size)?, size)
    }

    /// Maps whatever an ivshmem server sent. Such a file may shrink, so only a guest may touch the
    /// mapping, where KVM catches the fault; the host goes through [`Self::file`].
    pub fn foreign(fd: OwnedFd) -> Result<Self, Error> {
        let file = Arc::new(File::from(fd));
        let action = "map the shared memory";
        let size = file.metadata().context(action)?.len();
        check_shm_size(size)?;
        let length = usize::try_from(size).map_err(|_| Error::BadSize(size))?;
        let mapping = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), length);
        Ok(Self { file, mapping: mapping.map_err(io::Error::other).context(action)? })
    }

    /// Maps a descriptor from another process, if it is a sealed memfd of `size` bytes.
    pub(crate) fn adopt(fd: OwnedFd, size: u64) -> Result<Self, Error> {
        if !is_sealed(&fd) {
            return Err(Error::Protocol("its memory is not a memfd with a sealed size"));
        }
        if !rustix::fs::fstat(&fd).is_ok_and(|file| u64::try_from(file.st_size) == Ok(size)) {
            return Err(Error::Protocol("its memory does not have the size that it named"));
        }
        Self::foreign(fd)
    }

    /// Whether the file is sealed against shrinking, so that the host can safely touch the mapping.
    pub fn is_sealed(&self) -> bool {
        is_sealed(self) && self.file.metadata().is_ok_and(|file| file.len() >= self.size())
    }

    /// Fails if the file has shrunk, so that it no longer reaches up to `end`.
    pub fn check_backed(&self, end: u64) -> io::Result<()> {
        match self.file.metadata()?.len() {
            length if length >= end => Ok(()),
            length => Err(io::Error::other(format!(
                "another program has cut its file from {} to {}",
                Size(self.size()),
                Size(length)
            ))),
        }
    }

    /// Why a page of the mapping may have faulted, if the file shows a reason.
    pub fn why_unbacked(&self) -> Option<io::Error> {
        // A memfd's file system has no size, and so no free blocks.
        let is_full =
            || rustix::fs::fstatfs(self).is_ok_and(|fs| fs.f_blocks > 0 && fs.f_bavail == 0);
        self.check_backed(self.size())
            .err()
            .or_else(|| is_full().then(|| rustix::io::Errno::NOSPC.into()))
    }

    /// The error that ends a guest which has used such a page.
    pub fn unbacked(cause: io::Error) -> tandem_spec::Error {
        tandem_spec::Error::from_cause(ErrorKind::Host, cause)
            .about("the host can no longer back the guest's shared memory")
    }

    /// Locks the mapping into the host's RAM, until it is unmapped.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping, and locking changes no byte.
        Ok(unsafe { rustix::mm::mlock(self.mapping.as_ptr().cast(), self.mapping.size()) }?)
    }

    /// The byte ranges that may hold something other than zeroes.
    pub fn data_ranges(&self) -> io::Result<Vec<Range<u64>>> {
        let (mut ranges, mut end) = (Vec::new(), 0);
        loop {
            let start = match seek(self, SeekFrom::Data(end)) {
                Err(rustix::io::Errno::NXIO) => return Ok(ranges),
                start => start?,
            };
            end = seek(self, SeekFrom::Hole(start))?;
            ranges.push(start..end);
        }
    }

    /// The file behind the mapping.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.mapping.size() as u64
    }

    /// Where this process has it mapped, for as long as `self` lives.
    pub fn host_address(&self) -> u64 {
        self.mapping.as_ptr() as u64
    }

    /// The bytes, which the other end may change at any time.
    pub fn bytes(&self) -> VolatileSlice<'_> {
        self.mapping.as_volatile_slice()
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The word that each side last wrote on each channel.
#[derive(Debug)]
pub(crate) struct Words(pub(crate) Arc<SharedMemory>);

impl Words {
    const SIZE: u64 = 4096;

    pub(crate) fn create() -> Result<Self, Error> {
        let words = Self(SharedMemory::create("tandem-words", Self::SIZE)?.into());
        for channel in 0..CHANNELS {
            words.store(Side::Zero, channel, 1);
            words.store(Side::One, channel, 1);
        }
        Ok(words)
    }

    pub(crate) fn adopt(fd: OwnedFd) -> Result<Self, Error> {
        SharedMemory::adopt(fd, Self::SIZE).map(|page| Self(page.into()))
    }

    pub(crate) fn load(&self, writer: Side, channel: usize) -> u32 {
        self.word(writer, channel).load(Ordering::Acquire)
    }

    pub(crate) fn store(&self, writer: Side, channel: usize, value: u32) {
        self.word(writer, channel).store(value, Ordering::Release);
    }

    fn word(&self, writer: Side, channel: usize) -> &AtomicU32 {
        let offset = (writer.index() * CHANNELS + channel) * size_of::<u32>();
        self.0.mapping.get_atomic_ref(offset).expect("a page holds every word")
    }
}

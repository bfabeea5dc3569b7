//! The options that describe one guest.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tandem::{Builder, Mode, Vm};

use crate::values::{self, LinkSpec};

#[derive(Args)]
pub struct GuestOptions {
    /// The kernel: a bzImage, or an ELF file with or without a PVH note
    #[arg(long, value_name = "FILE", required = true)]
    kernel: Option<PathBuf>,
    /// An initrd, laid over the kernel's built-in initramfs
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Added to the kernel's default command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Vec<OsString>,
    /// The guest's RAM, such as 512M or 2G; a bare number is MiB [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_size)]
    memory: Option<u64>,
    /// The number of vCPUs, 1 to 64 [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Add a mailbox, linked to the other guest that names SOCKET; may be repeated
    #[arg(long, value_name = "SOCKET[,mode=M][,shm=SIZE][,side=0|1]", value_parser = LinkSpec::parse)]
    mbox_peer: Vec<LinkSpec>,
    /// The way that interrupts take on each link: simple, receive or both
    #[arg(long, value_name = "M", default_value_t)]
    mode: Mode,
    /// Each link's shared memory, a power of two from 4K [default: 2M, or the peer's]
    #[arg(long, value_name = "SIZE", value_parser = values::byte_size)]
    shm: Option<u64>,
    /// Start the guest only when every link has a peer
    #[arg(long, requires = "mbox_peer")]
    wait_peer: bool,
}

impl GuestOptions {
    /// The files that the run reads.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.kernel.iter().chain(&self.initrd)
    }

    pub fn builder(&self) -> Builder {
        let builder = Vm::builder(self.kernel.clone().unwrap_or_default());
        let builder = self.initrd.iter().fold(builder, Builder::initrd);
        let builder = self.cmdline.iter().fold(builder, Builder::cmdline);
        let builder = self.memory.into_iter().fold(builder, Builder::memory_bytes);
        let builder = self.cpus.into_iter().fold(builder, Builder::cpus);
        let links = self.mbox_peer.iter().map(|spec| spec.link(self.mode, self.shm));
        links.fold(builder, Builder::link).wait_for_peers(self.wait_peer)
    }
}

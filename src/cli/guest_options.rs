//! The options that describe one guest, alone or in a pair.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tandem::{Builder, Mode, Share, Vm};

use crate::values;

#[derive(Args, Clone)]
pub struct GuestOptions {
    /// The kernel: a bzImage, an ELF file or a Multiboot 1 image
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// An initrd, laid over the kernel's built-in initramfs; for Multiboot, the modules
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// Added to the kernel's default command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Vec<OsString>,
    /// The guest's RAM, such as 512M or 2G; a bare number is MiB [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_size)]
    pub memory: Option<u64>,
    /// The number of vCPUs, 1 to 64 [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// The way that interrupts take on a link: simple, receive or both [default: both]
    #[arg(long, value_name = "M")]
    pub mode: Option<Mode>,
    /// Run this shell command in the guest, pass its output on, and exit with its status
    #[arg(long, value_name = "COMMAND", allow_hyphen_values = true)]
    pub exec: Option<OsString>,
    /// Mount a host folder in the guest, by default at the same path; may be repeated
    #[arg(long, value_name = "DIR[:MOUNT][:ro]", value_parser = values::share)]
    pub share: Vec<Share>,
}

impl GuestOptions {
    /// The files that the run reads.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.kernel.iter().chain(&self.initrd)
    }

    /// These options, with `common` for what they leave open. Lists add up.
    pub fn over(self, common: Self) -> Self {
        Self {
            kernel: self.kernel.or(common.kernel),
            initrd: self.initrd.or(common.initrd),
            cmdline: [common.cmdline, self.cmdline].concat(),
            memory: self.memory.or(common.memory),
            cpus: self.cpus.or(common.cpus),
            mode: self.mode.or(common.mode),
            exec: self.exec.or(common.exec),
            share: [common.share, self.share].concat(),
        }
    }

    /// The guest, without its links.
    pub fn builder(&self) -> Builder {
        let builder =
            Vm::builder(self.kernel.clone().unwrap_or_default()).agent(self.exec.is_some());
        let builder = self.initrd.iter().fold(builder, Builder::initrd);
        let builder = self.cmdline.iter().fold(builder, Builder::cmdline);
        let builder = self.memory.into_iter().fold(builder, Builder::memory_bytes);
        let builder = self.cpus.into_iter().fold(builder, Builder::cpus);
        self.share.iter().cloned().fold(builder, Builder::share)
    }
}

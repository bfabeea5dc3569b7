use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use tandem_machine::{Config, Machine};

use crate::sandbox::new_sandbox;
use crate::{Error, Ivshmem, Link, Share, StopToken, Trace, Vm};

/// Describes a guest; made by [`Vm::builder`]. Nothing is checked before [`start`](Self::start).
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder(pub(crate) Config);

impl Builder {
    /// An initrd. Linux lays it over its built-in initramfs. For a Multiboot kernel this is the
    /// list of modules, as in QEMU: `FILE ARGUMENTS,FILE ARGUMENTS`.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.initrd = Some(path.into());
        self
    }

    /// Adds to the kernel's command line, after Tandem's own arguments and earlier calls.
    pub fn cmdline(mut self, text: impl AsRef<OsStr>) -> Self {
        if !self.0.cmdline.is_empty() {
            self.0.cmdline.push(b' ');
        }
        self.0.cmdline.extend(text.as_ref().as_bytes());
        self
    }

    /// The guest's RAM, from 2 MiB to 512 GiB; 256 MiB by default.
    pub fn memory_bytes(mut self, size: u64) -> Self {
        self.0.memory = size;
        self
    }

    /// 1 to 64 vCPUs; one by default.
    pub fn cpus(mut self, count: u32) -> Self {
        self.0.cpus = count;
        self
    }

    /// Adds a mailbox on `link`, in the next PCI slot. A guest has up to 16.
    pub fn link(mut self, link: Link) -> Self {
        self.0.links.push(link.0);
        self
    }

    /// Adds an ivshmem device, in a slot after the mailboxes. It counts among the 16 links.
    pub fn ivshmem(mut self, device: Ivshmem) -> Self {
        self.0.ivshmem.push(device.0);
        self
    }

    /// Mounts a host folder in a Linux guest. A guest has up to 8 shares.
    pub fn share(mut self, share: Share) -> Self {
        self.0.shares.push(share.0);
        self
    }

    /// Whether a Linux guest gets the agent behind [`Vm::run`]; it does by default. The agent's
    /// channel adds a virtio console and a second serial port to the machine.
    pub fn agent(mut self, agent: bool) -> Self {
        self.0.agent = agent;
        self
    }

    /// Records this guest's mailbox events. They then pass through the VMM in every mode, which
    /// the guest can tell only by their speed.
    pub fn trace(mut self, trace: &Trace) -> Self {
        self.0.trace = Some(trace.file.clone());
        self
    }

    /// Runs no guest code until every link has had a peer. [`start`](Self::start) still returns
    /// at once.
    pub fn wait_for_peers(mut self, wait: bool) -> Self {
        self.0.wait_for_peers = wait;
        self
    }

    /// Ends the run with [`Outcome::TimedOut`](crate::Outcome::TimedOut) this long after
    /// [`start`](Self::start) was called. There is none by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// Lets `token` stop this guest.
    pub fn stop_token(mut self, token: &StopToken) -> Self {
        self.0.stop = Some(token.0.clone());
        self
    }

    /// Makes the guest wait when 64 KiB of its console output are unread. By default it never
    /// waits, and the [`Console`](crate::Console) keeps the last 1 MiB.
    pub fn lossless_console(mut self, lossless: bool) -> Self {
        self.0.lossless_console = lossless;
        self
    }

    /// Confines each thread of this guest to the system calls and the files that it needs, and
    /// ends the run at a forbidden call. Your own threads stay free. It installs a handler for
    /// SIGSYS, and is off by default.
    pub fn sandbox(mut self, is_on: bool) -> Self {
        self.0.sandbox = is_on;
        self
    }

    /// Loads the kernel, joins the links and starts the guest.
    pub fn start(&self) -> Result<Vm, Error> {
        let start = || Machine::start(&self.0).map(Vm::new).map_err(Error::from_machine);
        if self.0.sandbox { new_sandbox(&self.0.grants())?.around(start) } else { start() }
    }
}

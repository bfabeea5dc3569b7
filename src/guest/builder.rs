//! The description of a guest, for the library's users.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tandem_sandbox::{Access, Grant};
use tandem_spec::{Allow, FindingKind, GdbAddress, GuestSpec, MemoryFileSpec, OnReset, Variable};

use super::links::Links;
use super::trace::Trace;
use crate::ivshmem::Ivshmem;
use crate::link::Link;
use crate::remoteproc::Remoteproc;
use crate::share::Share;
use crate::stop::StopToken;

/// Describes a guest; made by [`Guest::builder`](crate::Guest::builder). Nothing is checked before
/// [`start`](Self::start), or the start of the [`System`](crate::System) that it is given to.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) spec: GuestSpec,
    pub(crate) attachments: Attachments,
}

/// The parts of a guest's description that are live objects, which a spec cannot hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attachments {
    pub(crate) links: Links,
    pub(crate) trace: Option<Trace>,
    pub(crate) stop: Option<StopToken>,
    /// What messages and the trace call the guest. It is set at the start.
    pub(crate) name: String,
    pub(crate) notice: Option<Notice>,
    /// They are bound once, and serve each run of a series.
    #[cfg(feature = "gdb")]
    pub(crate) gdb_listeners: Vec<(tandem_spec::GdbSpec, Arc<tandem_gdb::Listener>)>,
}

/// Tells the user of something that is no guest's output, such as how to connect gdb.
#[derive(Clone)]
pub(crate) struct Notice(pub(crate) Arc<dyn Fn(&str) + Send + Sync>);

impl std::fmt::Debug for Notice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Notice")
    }
}

impl Builder {
    /// An initrd. Linux lays it over its built-in initramfs. For a Multiboot kernel this is the
    /// list of modules, as in QEMU: `FILE ARGUMENTS,FILE ARGUMENTS`.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        self.spec.initrd = Some(path.into());
        self
    }

    /// Adds to the kernel's command line, after Tandem's own arguments and earlier calls.
    pub fn cmdline(mut self, text: impl AsRef<OsStr>) -> Self {
        self.spec.cmdline.push(text.as_ref().into());
        self
    }

    /// The guest's RAM, from 2 MiB to 512 GiB; 256 MiB by default.
    pub fn memory_bytes(mut self, size: u64) -> Self {
        self.spec.memory = Some(size);
        self
    }

    /// 1 to 64 vCPUs; one by default.
    pub fn cpus(mut self, count: u32) -> Self {
        self.spec.cpus = Some(count);
        self
    }

    /// Adds a mailbox on `link`, in the next PCI slot. A guest has up to 16.
    pub fn link(mut self, link: Link) -> Self {
        self.attachments.links.mailboxes.push(link);
        self
    }

    /// Adds an ivshmem device, in a slot after the mailboxes. It counts among the 16 links.
    pub fn ivshmem(mut self, device: Ivshmem) -> Self {
        self.attachments.links.ivshmem.push(device);
        self
    }

    /// Adds QEMU's `ivshmem-plain`, in a slot after the links. Its memory is `file`, whose size must
    /// be a power of two from 4 KiB. A file that is missing or empty gets 4 MiB.
    pub fn ivshmem_plain(mut self, file: impl Into<PathBuf>) -> Self {
        self.spec.sockets.ivshmem_plain.push(MemoryFileSpec { file: file.into(), size: None });
        self
    }

    /// Adds a remote processor, which a Linux guest loads and starts. Its mailbox comes after the
    /// others, and counts among the 16 links.
    pub fn remoteproc(mut self, remote: Remoteproc) -> Self {
        self.spec.remoteproc.push(remote.0);
        self
    }

    /// Mounts a host folder in a Linux guest. A guest has up to 8 shares.
    pub fn share(mut self, share: Share) -> Self {
        self.spec.share.push(share.0);
        self
    }

    /// Runs a Linux guest among the programs in `folder`. Its changes there are thrown away. With
    /// `/`, commands get this process's `PATH` and `HOME`, and can read all that it can.
    pub fn rootfs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.spec.rootfs = Some(folder.into());
        self
    }

    /// Sets a variable for each of the guest's commands.
    pub fn env(mut self, name: impl Into<String>, value: impl AsRef<OsStr>) -> Self {
        self.spec.env.push(Variable { name: name.into(), value: Some(value.as_ref().into()) });
        self
    }

    /// Whether a Linux guest gets the agent behind [`Guest::run`](crate::Guest::run); it does by default. The agent's
    /// channel adds a virtio console and a second serial port to the machine. Without it,
    /// [findings](crate::Guest::findings) come from the console alone.
    pub fn agent(mut self, agent: bool) -> Self {
        self.spec.no_agent = !agent;
        self
    }

    /// Records this guest's links, console and findings. Its events then pass through the VMM in every mode, which
    /// the guest can tell only by their speed.
    pub fn trace(mut self, trace: &Trace) -> Self {
        self.attachments.trace = Some(trace.clone());
        self
    }

    /// Runs no guest code until every link has had a peer. [`start`](Self::start) still returns
    /// at once.
    pub fn wait_for_peers(mut self, wait: bool) -> Self {
        self.spec.sockets.wait_peer = wait;
        self
    }

    /// Ends the run with [`Outcome::TimedOut`](crate::Outcome::TimedOut) this long after
    /// [`start`](Self::start) was called. There is none by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }

    /// Lets `token` stop this guest.
    pub fn stop_token(mut self, token: &StopToken) -> Self {
        self.attachments.stop = Some(token.clone());
        self
    }

    /// Makes the guest wait when 64 KiB of its console output are unread. By default it never
    /// waits, and the [`Console`](crate::Console) keeps the last 1 MiB.
    pub fn lossless_console(mut self, lossless: bool) -> Self {
        self.spec.lossless_console = lossless;
        self
    }

    /// Confines each thread of this guest to the system calls and the files that it needs, and
    /// ends the run at a forbidden call. Your own threads stay free. It installs a handler for
    /// SIGSYS, and is off by default.
    pub fn sandbox(mut self, is_on: bool) -> Self {
        self.spec.sandbox = is_on;
        self
    }

    /// What a reset does; by default it ends the guest. See [`Guest::restart`](crate::Guest::restart).
    pub fn on_reset(mut self, action: OnReset) -> Self {
        self.spec.on_reset = Some(action);
        self
    }

    /// The attached links, and then those at the spec's sockets.
    pub(crate) fn all_links(&self) -> Links {
        let (mut links, sockets) = (self.attachments.links.clone(), &self.spec.sockets);
        let mode = self.spec.mode.unwrap_or_default();
        links
            .mailboxes
            .extend(sockets.mbox_peer.iter().map(|it| Link::from_spec(it, mode, sockets.shm)));
        links.ivshmem.extend(sockets.ivshmem.iter().map(|it| Ivshmem::from_spec(it, mode)));
        links
    }

    /// What the guest needs in a sandbox.
    pub(crate) fn grants(&self) -> Vec<Grant> {
        let mut grants = tandem_machine::grants(&self.spec);
        grants.extend(self.all_links().grants());
        grants.extend(vmlinux_beside(&self.spec).map(|path| Grant(path, Access::Read)));
        grants.extend(self.spec.core.clone().map(|path| Grant(path, Access::WritePrivately)));
        grants.extend(self.spec.gdb_stubs().map(|gdb| match gdb.own_address() {
            GdbAddress::Socket(path) => Grant(path, Access::Socket),
            GdbAddress::Port(_) => Grant(PathBuf::new(), Access::Connect),
        }));
        grants
    }
}

/// What is made of [findings](crate::Guest::findings).
impl Builder {
    /// Whether every finding fails the guest, and not only an oops. By default it does in a
    /// [`System`](crate::System) and with the debug kernel.
    pub fn strict(mut self, is_strict: bool) -> Self {
        self.spec.finding_rules.strict = Some(is_strict);
        self
    }

    /// Makes findings of the guest's mistakes on its links, such as a word that it overwrites before
    /// the peer has taken it. Its events then pass through the VMM, and it is strict by default.
    #[cfg(feature = "diagnostics")]
    pub fn check(mut self, is_checked: bool) -> Self {
        self.spec.finding_rules.check = is_checked;
        self
    }

    /// Accepts all findings of this kind.
    pub fn allow(mut self, kind: FindingKind) -> Self {
        self.spec.finding_rules.allow.push(Allow { kind, pattern: None });
        self
    }

    /// Accepts the findings of this kind in whose report a line matches `regex`.
    pub fn allow_matching(mut self, kind: FindingKind, regex: impl Into<String>) -> Self {
        self.spec.finding_rules.allow.push(Allow { kind, pattern: Some(regex.into()) });
        self
    }

    /// Reads the standard output of every command as TAP, for
    /// [`test_results`](crate::Guest::test_results). One that prints none is a failed test.
    pub fn tap(mut self, reads_tap: bool) -> Self {
        self.spec.finding_rules.tap = reads_tap;
        self
    }
}

/// The vmlinux that has a bzImage's symbols, if one lies beside it, as in Tandem's cache.
pub(super) fn vmlinux_beside(spec: &GuestSpec) -> Option<PathBuf> {
    let kernel =
        spec.kernel.as_ref().filter(|it| it.file_name().is_some_and(|name| name == "bzImage"))?;
    Some(kernel.with_file_name("vmlinux")).filter(|it| it.is_file())
}

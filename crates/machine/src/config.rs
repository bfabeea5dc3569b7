use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_devices::mailbox::Mode;
use tandem_link::ivshmem::{self, Client, Connection};
use tandem_link::{JoinDeadline, LocalLink, Membership, Request, Size};
use tandem_os::EventFlag;
use tandem_sandbox::{Access, Grant};

use crate::memory::FaultClock;
use crate::tuning::Needs;
use crate::{Error, ShareConfig, Trace, Wishes, x86};

const MAX_CPUS: u32 = 64;
const MIN_MEMORY: u64 = 2 << 20;
const MAX_MEMORY: u64 = 512 << 30;
const MAX_LINKS: usize = 16;
const MAX_SHARES: usize = 8;

/// All that describes a machine.
#[derive(Clone, Debug)]
pub struct Config {
    /// A bzImage or an ELF file.
    pub kernel: PathBuf,
    /// Handed to the kernel as it is.
    pub initrd: Option<PathBuf>,
    /// Added to the default command line.
    pub cmdline: Vec<u8>,
    /// RAM in bytes.
    pub memory: u64,
    /// The number of vCPUs.
    pub cpus: u32,
    /// One mailbox each.
    pub links: Vec<LinkConfig>,
    /// One ivshmem device each.
    pub ivshmem: Vec<IvshmemConfig>,
    /// Run no guest code until every link has had a peer.
    pub wait_for_peers: bool,
    /// Counted from the start of the set-up.
    pub timeout: Option<Duration>,
    /// Ends the run when raised.
    pub stop: Option<Arc<EventFlag>>,
    /// Make the guest wait for the console's reader.
    pub lossless_console: bool,
    /// Give a Linux guest the ports for its agent, and tell it to start one.
    pub agent: bool,
    /// One virtio-9p device each.
    pub shares: Vec<ShareConfig>,
    /// Where the mailboxes report their events.
    pub trace: Option<Arc<Trace>>,
    /// How it is to be tuned.
    pub tuning: Wishes,
    /// Confine its threads, whether or not the process is.
    pub sandbox: bool,
}

impl Config {
    /// The defaults, for `kernel`.
    pub fn new(kernel: PathBuf) -> Self {
        Self {
            kernel,
            initrd: None,
            cmdline: Vec::new(),
            memory: 256 << 20,
            cpus: 1,
            links: Vec::new(),
            ivshmem: Vec::new(),
            wait_for_peers: false,
            timeout: None,
            stop: None,
            lossless_console: false,
            agent: true,
            shares: Vec::new(),
            trace: None,
            tuning: Wishes::default(),
            sandbox: false,
        }
    }

    pub(crate) fn has_agent(&self, is_linux: bool) -> bool {
        self.agent && is_linux
    }

    /// Loads the kernel as a start would, but needs no KVM and runs nothing.
    pub fn try_load(&self) -> Result<(), Error> {
        x86::Guest::load(self).map(drop)
    }

    /// The files that it needs in a sandbox.
    pub fn grants(&self) -> Vec<Grant> {
        let named = |path: &str, access| Grant(path.into(), access);
        let mut grants =
            vec![named("/dev/kvm", Access::Control), named("/proc/self", Access::Statistics)];
        let modules = self.initrd.iter().flat_map(|list| x86::module_files(list));
        let inputs = modules.chain([self.kernel.clone()]).filter(|path| !path.is_dir());
        grants.extend(inputs.map(|path| Grant(path, Access::Read)));
        grants.extend(self.tuning.host_files().iter().map(|path| named(path, Access::Read)));
        grants.extend(FaultClock::grants());
        grants.extend(self.shares.iter().map(|share| {
            Grant(
                share.folder.clone(),
                if share.read_only { Access::ReadShare } else { Access::WriteShare },
            )
        }));
        grants.extend(self.links.iter().filter_map(|link| match &link.meeting {
            Meeting::Socket(path) => Some(Grant(path.clone(), Access::Socket)),
            Meeting::Local(_) => None,
        }));
        grants.extend(self.ivshmem.iter().map(|it| Grant(it.socket.clone(), Access::Connect)));
        grants
    }

    pub(crate) fn needs(&self) -> Needs {
        let mut modes =
            self.links.iter().map(|it| it.mode).chain(self.ivshmem.iter().map(|it| it.mode));
        let has_busy_event_loop = modes.any(|mode| mode == Mode::Simple);
        Needs { cpus: self.cpus as usize, memory: self.memory, has_busy_event_loop }
    }

    /// What the guest's init needs to know, as words for the kernel's command line.
    pub(crate) fn init_arguments(&self, is_linux: bool) -> String {
        let agent = if self.has_agent(is_linux) { " tandem_agent=1" } else { "" };
        match self.shares.len() {
            0 => agent.into(),
            count => format!("{agent} tandem_shares={count}"),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { cpus, memory, links, .. } = self;
        let refuse = |why: String| Err(Error::Config(why));
        if !(1..=MAX_CPUS).contains(cpus) {
            return refuse(format!("a guest has 1 to {MAX_CPUS} vCPUs, not {cpus}"));
        }
        if !(MIN_MEMORY..=MAX_MEMORY).contains(memory) || !memory.is_multiple_of(4096) {
            let [least, most, asked] = [MIN_MEMORY, MAX_MEMORY, *memory].map(Size);
            return refuse(format!(
                "guest memory is {least} to {most} in pages of 4 KiB, not {asked}"
            ));
        }
        let count = links.len() + self.ivshmem.len();
        if count > MAX_LINKS {
            return refuse(format!("a guest has at most {MAX_LINKS} links, not {count}"));
        }
        if self.shares.len() > MAX_SHARES {
            return refuse(format!(
                "a guest has at most {MAX_SHARES} shares, not {}",
                self.shares.len()
            ));
        }
        let sizes =
            links.iter().filter_map(|link| link.request.shm_size).map(tandem_link::check_shm_size);
        let vectors = self.ivshmem.iter().map(|device| ivshmem::check_vectors(device.vectors));
        sizes
            .chain(vectors)
            .collect::<Result<(), _>>()
            .map_err(|error| Error::Config(error.to_string()))
    }
}

/// Where the two ends of a link find each other.
#[derive(Clone, Debug)]
pub enum Meeting {
    /// At a UNIX socket.
    Socket(PathBuf),
    /// Within this process.
    Local(LocalLink),
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(f, "link {}", path.display()),
            Self::Local(_) => f.write_str("local link"),
        }
    }
}

/// One end of a link.
#[derive(Clone, Debug)]
pub struct LinkConfig {
    /// Where.
    pub meeting: Meeting,
    /// This end's mode.
    pub mode: Mode,
    /// What this end insists on.
    pub request: Request,
}

impl LinkConfig {
    /// Takes an end, giving up at `deadline` or when `stop` is raised.
    pub fn join(
        &self,
        deadline: Option<Instant>,
        stop: Option<&EventFlag>,
    ) -> Result<Membership, Error> {
        let joined = match &self.meeting {
            Meeting::Socket(path) => {
                tandem_link::join(path, self.request, JoinDeadline::new(deadline, stop))
            }
            Meeting::Local(link) => link.join(self.request),
        };
        joined.map_err(|source| Error::of_join(self.meeting.to_string(), source, deadline))
    }
}

/// One client of an ivshmem server.
#[derive(Clone, Debug)]
pub struct IvshmemConfig {
    /// The server's.
    pub socket: PathBuf,
    /// The device's MSI-X vectors.
    pub vectors: u16,
    /// The way that interrupts take.
    pub mode: Mode,
}

impl IvshmemConfig {
    /// As [`LinkConfig::join`].
    pub fn join(
        &self,
        deadline: Option<Instant>,
        stop: Option<&EventFlag>,
    ) -> Result<Connection, Error> {
        Client::join(&self.socket, self.vectors, JoinDeadline::new(deadline, stop)).map_err(
            |source| Error::of_join(format!("ivshmem {}", self.socket.display()), source, deadline),
        )
    }
}

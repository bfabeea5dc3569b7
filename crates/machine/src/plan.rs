//! What all the boots of one guest have in common.

use std::fs::File;
use std::io;
use std::sync::Arc;

use kvm_ioctls::Kvm;
use tandem_devices::mailbox::RemoteEntry;
use tandem_link::{SharedMemory, open_memory};
use tandem_spec::{Error, GuestSpec, MemoryFileSpec, Mode, Tuning};

use crate::arch::{self, Kernel, Platform};
use crate::debug::DebugSupport;
use crate::kvm;
use crate::preflight::open_kernel;
use crate::share::OpenShare;
use crate::tuning::{self, HostFacts, Needs};

/// A guest whose options are checked and whose files are open. Making one touches no link, so a
/// start that is refused disturbs no peer.
///
/// The files stay open, so each boot gets the same ones, whatever has become of their paths.
pub struct BootPlan {
    pub(crate) kvm: Arc<Kvm>,
    pub(crate) platform: Platform,
    pub(crate) shares: Vec<OpenShare>,
    /// One for each ivshmem-plain device.
    pub(crate) memory_files: Vec<Arc<SharedMemory>>,
    pub(crate) tuning: Tuning,
}

impl BootPlan {
    /// `spec` must have passed its own check. `modes` are those of the guest's links, on which the tuning depends.
    pub fn new(spec: &GuestSpec, mut modes: impl Iterator<Item = Mode>) -> Result<Self, Error> {
        let shares = OpenShare::all(spec)?;
        let kernel = open_kernel(spec)?;
        let kvm = Arc::new(kvm::open()?);
        let platform = Platform::new(&kvm, kernel)?;
        let needs = Needs {
            cpus: spec.cpu_count() as usize,
            memory: spec.memory_bytes(),
            has_busy_event_loop: modes.any(tandem_devices::receives_through_event_loop),
        };
        let tuning = tuning::decide(&spec.tuning, needs, &HostFacts::new(&kvm, &platform.cpuid))?;
        let memory_files =
            spec.sockets.ivshmem_plain.iter().map(map_file).collect::<Result<_, _>>()?;
        Ok(Self { kvm, platform, shares, memory_files, tuning })
    }

    /// Whether the kernel is Linux.
    pub fn is_linux(&self) -> bool {
        self.platform.kernel.is_linux
    }

    /// The kernel's file.
    pub fn image(&self) -> Option<&File> {
        self.platform.kernel.file()
    }

    /// What this host's KVM can do for a debugger.
    pub fn debug_support(&self) -> Result<DebugSupport, Error> {
        Ok(arch::debug_support(&self.kvm)?)
    }

    /// Writes all that a boot gets from the host: its files, its CPU, and its devices.
    pub fn fingerprint(&self, to: &mut dyn io::Write) -> io::Result<()> {
        let Tuning { idle_exits, balloon, .. } = self.tuning;
        writeln!(to, "{idle_exits} {balloon}")?;
        self.shares.iter().try_for_each(|share| share.fingerprint(to))?;
        self.platform.fingerprint(&self.tuning, to)
    }

    /// What was asked for, and what was chosen.
    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// The plan for one of this guest's remote processors, whose link has `mode`.
    pub fn for_remote(&self, mode: Mode) -> Result<RemotePlan, Error> {
        let has_busy_event_loop = tandem_devices::receives_through_event_loop(mode);
        let needs = Needs { cpus: 1, memory: 0, has_busy_event_loop };
        let facts = HostFacts::new(&self.kvm, &self.platform.cpuid);
        Ok(RemotePlan {
            kvm: self.kvm.clone(),
            tuning: tuning::decide(&Default::default(), needs, &facts)?,
        })
    }
}

/// What all the boots of a remote processor have in common.
pub struct RemotePlan {
    kvm: Arc<Kvm>,
    tuning: Tuning,
}

impl RemotePlan {
    /// The plan for one boot of the firmware that is in `memory`, which becomes the RAM.
    pub fn at(&self, memory: &Arc<SharedMemory>, entry: RemoteEntry) -> Result<BootPlan, Error> {
        Ok(BootPlan {
            kvm: self.kvm.clone(),
            platform: Platform::new(&self.kvm, Kernel::loaded(memory, entry))?,
            shares: Vec::new(),
            memory_files: Vec::new(),
            tuning: self.tuning.clone(),
        })
    }
}

fn map_file(MemoryFileSpec { file, size }: &MemoryFileSpec) -> Result<Arc<SharedMemory>, Error> {
    let memory = open_memory(file, *size).and_then(|file| SharedMemory::foreign(file.into()));
    memory.map(Arc::new).map_err(|error| Error::from(error).about(file.display()))
}

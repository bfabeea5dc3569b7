//! From a [`Config`] to the parts of a machine that is ready to run.

use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::VcpuFd;
use tandem_devices::bus::Bus;
use tandem_devices::host::{Doing, EventLoop as _};
use tandem_devices::ivshmem::Ivshmem;
use tandem_devices::mailbox::Mailbox;
use tandem_devices::pci::Function;
use tandem_devices::stream::Stream;
use tandem_devices::virtio::{VirtioBalloon, VirtioConsole, VirtioPci, VirtioShare};
use tandem_link::ivshmem::Connection;
use tandem_link::{Membership, SharedMemory, Signal, Size};

use vm_memory::GuestMemoryMmap;

use crate::event_loop::EventLoop;
use crate::kvm::vm::Vm;
use crate::memory::FaultClock;
use crate::run::Run;
use crate::{Config, Ending, Error, HostFacts, Tuning, kvm, memory, x86};

/// The guest's agent finds its virtio port by this name.
const AGENT_PORT: &str = "tandem.agent";

/// The two ways to the guest's agent. It picks one, by what its kernel has.
#[derive(Clone)]
pub struct AgentPorts {
    /// A virtio console's port, and COM2.
    pub streams: [Arc<Stream>; 2],
    /// Raised when either has news.
    pub news: Arc<Signal>,
}

/// What the host keeps of a machine, also after its end.
pub(crate) struct Handles {
    pub(crate) run: Arc<Run>,
    pub(crate) console: Arc<Stream>,
    pub(crate) agent: Option<AgentPorts>,
    pub(crate) tuning: Tuning,
}

/// What lives only as long as the run.
pub(crate) struct Parts {
    pub(crate) vcpus: Vec<VcpuFd>,
    pub(crate) watched: Watched,
    pub(crate) faults: Option<Arc<FaultClock>>,
    pub(crate) bus: Arc<Bus>,
    pub(crate) event_loop: EventLoop,
    pub(crate) vm: Arc<Vm>,
    pub(crate) links: Vec<Membership>,
    pub(crate) servers: Vec<Connection>,
}

/// The parts that have counters. Devices are in the order of their slots.
#[derive(Default)]
pub(crate) struct Watched {
    pub(crate) ram: GuestMemoryMmap,
    pub(crate) faults: Option<Arc<FaultClock>>,
    pub(crate) balloon: Option<Arc<VirtioBalloon>>,
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    pub(crate) ivshmem: Vec<Arc<Ivshmem>>,
}

/// Whatever can be refused is refused before a link is touched, so that a start that fails does
/// not disturb a peer.
pub(crate) fn assemble(
    config: &Config,
    deadline: Option<Instant>,
) -> Result<(Parts, Handles), Error> {
    config.check()?;
    let shares =
        config.shares.iter().map(|share| share.resolve()).collect::<Result<Vec<_>, _>>()?;
    let guest = x86::Guest::load(config)?;
    let kvm = kvm::open()?;
    guest.check_host()?;
    let cpuid = x86::Cpuid::new(&kvm)?;
    let tuning = config.tuning.decide(config.needs(), &HostFacts::new(&kvm, &cpuid))?;
    memory::tune(&guest.ram, &tuning)?;
    let run = Arc::new(Run::new()?);
    let vm = Arc::new(Vm::new(&kvm, guest.ram.clone(), run.clone())?);
    tuning.host_halt_poll_ns.map_or(Ok(()), |time| vm.set_halt_poll(time))?;

    let console = Stream::new(config.lossless_console, None);
    let (mut serial_streams, mut virtio, mut agent) = (vec![console.clone()], Vec::new(), None);
    if config.has_agent(guest.is_linux) {
        let news = Arc::new(Signal::new().doing("create an eventfd")?);
        let [port, com2] = [(); 2].map(|()| Stream::new(true, Some(news.clone())));
        virtio.push(VirtioPci::new(
            vm.clone(),
            VirtioConsole::new(guest.ram.clone(), port.clone(), AGENT_PORT)?,
        )?);
        serial_streams.push(com2.clone());
        agent = Some(AgentPorts { streams: [port, com2], news });
    }
    for (index, share) in shares.iter().enumerate() {
        let device =
            VirtioShare::new(guest.ram.clone(), &share.folder, share.read_only, share.tag(index))?;
        virtio.push(VirtioPci::new(vm.clone(), device)?);
    }
    let balloon = (tuning.balloon && guest.is_linux)
        .then(|| VirtioBalloon::new(vm.clone(), guest.ram.clone()))
        .transpose()?;
    virtio.extend(balloon.clone().map(|it| VirtioPci::new(vm.clone(), it)).transpose()?);
    let windows = guest.describe(&cpuid, serial_streams.len())?;

    let mut event_loop = EventLoop::new(run.clone(), tuning.poll_events)?;
    let end_with = |ending: Ending| {
        let run = run.clone();
        Box::new(move || run.end(ending.clone()))
    };
    if let Some(deadline) = deadline {
        event_loop.at(deadline, end_with(Ending::TimedOut))?;
    }
    if let Some(sandbox) = tandem_sandbox::Sandbox::current() {
        event_loop.end_at_violation(sandbox)?;
    }
    if let Some(stop) = &config.stop {
        event_loop.watch(stop.clone(), end_with(Ending::Stopped))?;
    }

    let (mut links, mut mailboxes) = (Vec::new(), Vec::new());
    for link in &config.links {
        let end = link.join(deadline, config.stop.as_deref())?;
        let tracer = config.trace.as_ref().map(|trace| trace.track(link, end.side()));
        mailboxes.push(Mailbox::new(vm.clone(), &mut event_loop, end.clone(), link.mode, tracer)?);
        links.push(end);
    }
    let (mut servers, mut ivshmem) = (Vec::new(), Vec::new());
    for device in &config.ivshmem {
        let connection = device.join(deadline, config.stop.as_deref())?;
        ivshmem.push(Ivshmem::new(vm.clone(), &event_loop, connection.clone(), device.mode));
        servers.push(connection);
    }
    if tuning.lock_shm {
        let memories =
            links.iter().map(|it| it.memory()).chain(servers.iter().map(|it| it.memory()));
        memories.map(AsRef::as_ref).try_for_each(lock)?;
    }
    let mut functions: Vec<Arc<dyn Function>> =
        mailboxes.iter().map(|it| it.clone() as _).collect();
    functions.extend(ivshmem.iter().map(|it| it.clone() as _));
    functions.extend(virtio.into_iter().map(|it| it as _));
    let bus = guest.wire(&vm, windows, serial_streams, functions)?;
    let vcpus = guest.prepare(&kvm, &vm, cpuid, &tuning)?;
    let faults = FaultClock::new();
    let watched = Watched { ram: guest.ram, faults: faults.clone(), balloon, mailboxes, ivshmem };
    let parts = Parts { vcpus, watched, faults, bus, event_loop, vm, links, servers };
    Ok((parts, Handles { run, console, agent, tuning }))
}

fn lock(memory: &SharedMemory) -> Result<(), Error> {
    memory.lock().map_err(|error| {
        let size = Size(memory.size());
        Error::Failed(
            format!("cannot lock {size} of shared memory: {error}; raise `ulimit -l`").into(),
        )
    })
}

//! From a [`Config`] to the parts of a machine that is ready to run.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::VcpuFd;
use tandem_devices::bus::Bus;
use tandem_devices::host::EventLoop as _;
use tandem_devices::ivshmem::Ivshmem;
use tandem_devices::mailbox::Mailbox;
use tandem_devices::pci::Function;
use tandem_devices::stream::Stream;
use tandem_devices::virtio::{Backend, VirtioBalloon, VirtioConsole, VirtioPci, VirtioShare};
use tandem_link::ivshmem::Connection;
use tandem_link::{Membership, SharedMemory, Size};
use tandem_os::{Context, EventFlag};
use tandem_sandbox::Sandbox;
use vm_memory::GuestMemoryMmap;

use crate::event_loop::EventLoop;
use crate::kvm::vm::Vm;
use crate::memory::FaultClock;
use crate::run::Run;
use crate::{
    Config, Ending, Error, HostFacts, IvshmemConfig, LinkConfig, ShareConfig, Tuning, kvm, memory,
    x86,
};

/// The guest's agent finds its virtio port by this name.
const AGENT_PORT: &str = "tandem.agent";

/// The two ways to the guest's agent. It picks one, by what its kernel has.
#[derive(Clone)]
pub struct AgentPorts {
    /// A virtio console's port, and COM2.
    pub streams: [Arc<Stream>; 2],
    /// Raised when either has news.
    pub news: Arc<EventFlag>,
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
    /// Each ends the run, and the wait for peers.
    pub(crate) stops: Vec<Arc<EventFlag>>,
    pub(crate) bus: Arc<Bus>,
    pub(crate) event_loop: EventLoop,
    pub(crate) vm: Arc<Vm>,
    pub(crate) links: Vec<Membership>,
    pub(crate) servers: Vec<Connection>,
}

/// The parts that have counters. Devices are in the order of their slots.
#[derive(Clone)]
pub(crate) struct Watched {
    pub(crate) ram: GuestMemoryMmap,
    pub(crate) faults: Option<Arc<FaultClock>>,
    pub(crate) balloon: Option<Arc<VirtioBalloon>>,
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    pub(crate) ivshmem: Vec<Arc<Ivshmem>>,
}

/// Each option is checked before a link is touched, so that a start that is refused does not
/// disturb a peer.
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

    let Fittings { serial, virtio, agent, balloon } =
        Fittings::new(config, &guest, &vm, &shares, &tuning)?;
    let (console, windows) = (serial[0].clone(), guest.describe(&cpuid, serial.len())?);
    let mut event_loop = EventLoop::new(run.clone(), tuning.poll_events)?;
    let stops = watch_for_endings(config, deadline, &run, &mut event_loop)?;

    let (links, mailboxes) = join_mailboxes(config, deadline, &vm, &mut event_loop)?;
    let (servers, ivshmem) = join_ivshmem(config, deadline, &vm, &event_loop)?;
    let memories = links.iter().map(|it| it.memory()).chain(servers.iter().map(|it| it.memory()));
    memories.filter(|_| tuning.lock_shm).map(AsRef::as_ref).try_for_each(lock)?;

    let mut functions: Vec<Arc<dyn Function>> =
        mailboxes.iter().map(|it| it.clone() as _).collect();
    functions.extend(ivshmem.iter().map(|it| it.clone() as _));
    functions.extend(virtio.into_iter().map(|it| it as _));
    let bus = guest.wire(&vm, windows, serial, functions)?;
    let vcpus = guest.prepare(&kvm, &vm, cpuid, &tuning)?;
    let faults = FaultClock::new();
    let watched = Watched { ram: guest.ram, faults, balloon, mailboxes, ivshmem };
    let parts = Parts { vcpus, watched, stops, bus, event_loop, vm, links, servers };
    Ok((parts, Handles { run, console, agent, tuning }))
}

/// The devices that have no peer.
struct Fittings {
    /// COM1 first.
    serial: Vec<Arc<Stream>>,
    virtio: Vec<Arc<VirtioPci>>,
    agent: Option<AgentPorts>,
    balloon: Option<Arc<VirtioBalloon>>,
}

impl Fittings {
    fn new(
        config: &Config,
        guest: &x86::Guest,
        vm: &Arc<Vm>,
        shares: &[ShareConfig],
        tuning: &Tuning,
    ) -> Result<Self, Error> {
        let mut serial = vec![Stream::new(config.lossless_console, None)];
        let (mut backends, mut agent, mut balloon) = (Vec::<Arc<dyn Backend>>::new(), None, None);
        if config.has_agent(guest.is_linux) {
            let news = Arc::new(EventFlag::new()?);
            let [port, com2] = [(); 2].map(|()| Stream::new(true, Some(news.clone())));
            backends.push(VirtioConsole::new(guest.ram.clone(), port.clone(), AGENT_PORT)?);
            serial.push(com2.clone());
            agent = Some(AgentPorts { streams: [port, com2], news });
        }
        for (index, share) in shares.iter().enumerate() {
            backends.push(VirtioShare::new(
                guest.ram.clone(),
                &share.folder,
                share.read_only,
                share.tag(index),
            )?);
        }
        if tuning.balloon && guest.is_linux {
            backends
                .push(balloon.insert(VirtioBalloon::new(vm.clone(), guest.ram.clone())?).clone());
        }
        let virtio = backends.into_iter().map(|backend| VirtioPci::new(vm.clone(), backend));
        Ok(Self { serial, virtio: virtio.collect::<Result<_, _>>()?, agent, balloon })
    }
}

/// Ends the run at the deadline, at a stop request, or at a forbidden call. Returns the signals of the last two.
fn watch_for_endings(
    config: &Config,
    deadline: Option<Instant>,
    run: &Arc<Run>,
    event_loop: &mut EventLoop,
) -> Result<Vec<Arc<EventFlag>>, Error> {
    let end_with = |ending: Ending| {
        let run = run.clone();
        Box::new(move || run.end(ending.clone()))
    };
    if let Some(deadline) = deadline {
        event_loop.at(deadline, end_with(Ending::TimedOut))?;
    }
    let mut stops = Vec::from_iter(config.stop.clone());
    if let Some(sandbox) = Sandbox::current() {
        // The machine names the call when it is taken down.
        let alarm = sandbox.as_fd().try_clone_to_owned().context("copy an eventfd")?;
        stops.push(Arc::new(EventFlag::adopt(alarm).expect("an eventfd")));
    }
    stops.iter().try_for_each(|stop| event_loop.watch(stop.clone(), end_with(Ending::Stopped)))?;
    Ok(stops)
}

fn join_mailboxes(
    config: &Config,
    deadline: Option<Instant>,
    vm: &Arc<Vm>,
    event_loop: &mut EventLoop,
) -> Result<(Vec<Membership>, Vec<Arc<Mailbox>>), Error> {
    let join = |link: &LinkConfig| {
        let end = link.join(deadline, config.stop.as_deref())?;
        let tracer = config.trace.as_ref().map(|trace| trace.track(link, end.side()));
        let mailbox = Mailbox::new(vm.clone(), event_loop, end.clone(), link.mode, tracer)?;
        Ok((end, mailbox))
    };
    config.links.iter().map(join).collect()
}

fn join_ivshmem(
    config: &Config,
    deadline: Option<Instant>,
    vm: &Arc<Vm>,
    event_loop: &EventLoop,
) -> Result<(Vec<Connection>, Vec<Arc<Ivshmem>>), Error> {
    let join = |server: &IvshmemConfig| {
        let connection = server.join(deadline, config.stop.as_deref())?;
        let device = Ivshmem::new(vm.clone(), event_loop, connection.clone(), server.mode);
        Ok((connection, device))
    };
    config.ivshmem.iter().map(join).collect()
}

fn lock(memory: &SharedMemory) -> Result<(), Error> {
    memory.lock().map_err(|error| {
        let size = Size(memory.size());
        Error::Failed(
            format!("cannot lock {size} of shared memory: {error}; raise `ulimit -l`").into(),
        )
    })
}

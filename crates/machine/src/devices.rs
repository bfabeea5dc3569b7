//! The devices of one boot: how they are made, held still, and saved.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_devices::host::{self, EventLoop};
use tandem_devices::ivshmem::{Ivshmem, IvshmemPlain, IvshmemSnapshot};
use tandem_devices::lifecycle::{Lifecycle, Snapshot};
use tandem_devices::mailbox::{Mailbox, MailboxSnapshot, RemoteRole};
use tandem_devices::observer::Observers;
use tandem_devices::pci::Function;
use tandem_devices::stream::Stream;
use tandem_devices::virtio::{
    Backend, VirtioBalloon, VirtioConsole, VirtioPci, VirtioShare, VirtioSnapshot,
};
use tandem_link::ivshmem::Client;
use tandem_link::{End, SharedMemory};
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind, Mode, Size};

use crate::arch::{Board, BoardSnapshot};
use crate::kvm::hooks::Hooks;
use crate::kvm::vm::Vm;
use crate::plan::BootPlan;

/// The guest's agent finds its virtio port by this name.
const AGENT_PORT: &str = "tandem.agent";

/// What a guest lends to each of its boots.
pub struct BootResources {
    /// COM1.
    pub console: Arc<Stream>,
    /// One mailbox each.
    pub mailboxes: Vec<MailboxEnd>,
    /// One ivshmem device each.
    pub ivshmem: Vec<(Arc<Client>, Mode, Observers)>,
    /// Who watches the vCPUs.
    pub hooks: Hooks,
}

/// The end of a link that a mailbox sits on.
pub struct MailboxEnd {
    /// It has no observer yet.
    pub end: Arc<End>,
    /// This end's mode.
    pub mode: Mode,
    /// What it has to do with a remote processor.
    pub role: RemoteRole,
    /// Who is told of the mailbox's events.
    pub observers: Observers,
}

/// The two ways to the guest's agent. The agent picks one, by the drivers that its kernel has.
#[derive(Clone)]
pub struct AgentPorts {
    /// A virtio console's port, and COM2.
    pub streams: [Arc<Stream>; 2],
    /// Raised when either stream has bytes to read, or closes.
    pub readable: Arc<EventFlag>,
}

/// The state of all the devices of a boot, as plain data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicesSnapshot {
    board: BoardSnapshot,
    mailboxes: Vec<MailboxSnapshot>,
    ivshmem: Vec<IvshmemSnapshot>,
    virtio: Vec<VirtioSnapshot>,
}

/// Each list is in the order of its PCI slots.
pub(crate) struct DeviceHandles {
    pub(crate) board: Board,
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    pub(crate) ivshmem: Vec<Arc<Ivshmem>>,
    virtio: Vec<Arc<VirtioPci>>,
    pub(crate) balloon: Option<Arc<VirtioBalloon>>,
    pub(crate) agent: Option<AgentPorts>,
    /// Those of the serial ports, COM1 first.
    pub(crate) serial_streams: Vec<Arc<Stream>>,
}

impl DeviceHandles {
    pub(crate) fn new(
        plan: &BootPlan,
        vm: &Arc<Vm>,
        event_loop: Arc<dyn EventLoop>,
        resources: BootResources,
    ) -> Result<Self, Error> {
        let (ram, mut serial_streams) = (vm.ram(), vec![resources.console]);
        let (mut backends, mut agent, mut balloon) = (Vec::<Arc<dyn Backend>>::new(), None, None);
        if plan.platform.kernel.has_agent {
            let readable = Arc::new(EventFlag::new()?);
            let [port, com2] = [(); 2].map(|()| Stream::new(true, Some(readable.clone())));
            backends.push(VirtioConsole::new(ram.clone(), port.clone(), AGENT_PORT)?);
            serial_streams.push(com2.clone());
            agent = Some(AgentPorts { streams: [port, com2], readable });
        }
        for share in &plan.shares {
            let (path, tag) = (share.path(), share.tag.clone());
            backends.push(VirtioShare::new(ram.clone(), &path, share.read_only, tag)?);
        }
        if plan.tuning.balloon && plan.platform.kernel.is_linux {
            backends.push(balloon.insert(VirtioBalloon::new(vm.clone(), ram.clone())?).clone());
        }
        let virtio =
            backends.into_iter().map(|backend| VirtioPci::new(vm.clone(), &*event_loop, backend));
        let virtio = virtio.collect::<Result<Vec<_>, _>>()?;

        if plan.tuning.lock_shm {
            resources.mailboxes.iter().try_for_each(|it| lock(it.end.memory()))?;
            resources.ivshmem.iter().try_for_each(|(client, ..)| lock(client.memory()))?;
            plan.memory_files.iter().try_for_each(|memory| lock(memory))?;
        }
        let new_mailbox = |MailboxEnd { end, mode, role, observers }| {
            Mailbox::new(vm.clone(), &*event_loop, end, mode, role, observers)
        };
        let mailboxes =
            resources.mailboxes.into_iter().map(new_mailbox).collect::<Result<Vec<_>, _>>()?;
        let new_ivshmem = |(client, mode, observers)| {
            Ivshmem::new(vm.clone(), event_loop.clone(), client, mode, observers)
        };
        let ivshmem =
            resources.ivshmem.into_iter().map(new_ivshmem).collect::<Result<Vec<_>, _>>()?;

        let mut functions = Vec::<Arc<dyn Function>>::new();
        functions.extend(mailboxes.iter().map(|it| it.clone() as _));
        functions.extend(ivshmem.iter().map(|it| it.clone() as _));
        let plain = plan.memory_files.iter().map(|it| IvshmemPlain::new(vm.clone(), it.clone()));
        functions.extend(plain.map(|it| Arc::new(it) as _));
        functions.extend(virtio.iter().map(|it| it.clone() as _));
        let board =
            Board::new(&plan.platform, vm.clone(), &*event_loop, &serial_streams, functions)?;
        board.describe(&plan.platform, ram)?;
        Ok(Self { board, mailboxes, ivshmem, virtio, balloon, agent, serial_streams })
    }

    /// The console, and the two ways to the agent.
    pub(crate) fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.serial_streams.iter().take(1).chain(self.agent.iter().flat_map(|it| &it.streams))
    }

    /// A link holds on to its device, and the device to the VM, until this is called.
    pub(crate) fn stop_following_links(&self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.end().stop_observing());
        self.ivshmem.iter().for_each(|device| device.client().stop_observing());
    }

    /// The devices whose eventfds belong to a link, and so outlive the boot.
    pub(crate) fn on_links(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        let mailboxes = self.mailboxes.iter().map(|it| &**it as &dyn Lifecycle);
        mailboxes.chain(self.ivshmem.iter().map(|it| &**it as _))
    }

    fn all(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        let virtio = self.virtio.iter().map(|it| &**it as _);
        self.on_links().chain(virtio).chain(self.board.parts())
    }
}

impl Lifecycle for DeviceHandles {
    fn reset(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::reset)
    }

    fn quiesce(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::quiesce)
    }

    fn resume(&self) -> host::Result {
        self.all().try_for_each(Lifecycle::resume)
    }
}

impl Snapshot for DeviceHandles {
    type State = DevicesSnapshot;

    fn save(&self) -> DevicesSnapshot {
        DevicesSnapshot {
            board: self.board.save(),
            mailboxes: self.mailboxes.iter().map(|it| it.save()).collect(),
            ivshmem: self.ivshmem.iter().map(|it| it.save()).collect(),
            virtio: self.virtio.iter().map(|it| it.save()).collect(),
        }
    }

    fn restore(&self, saved: &DevicesSnapshot) -> host::Result {
        self.board.restore(&saved.board)?;
        self.mailboxes
            .iter()
            .zip(&saved.mailboxes)
            .try_for_each(|(it, state)| it.restore(state))?;
        self.ivshmem.iter().zip(&saved.ivshmem).try_for_each(|(it, state)| it.restore(state))?;
        self.virtio.iter().zip(&saved.virtio).try_for_each(|(it, state)| it.restore(state))
    }
}

fn lock(memory: &SharedMemory) -> Result<(), Error> {
    memory.lock().map_err(|error| {
        Error::from_cause(ErrorKind::Host, error)
            .about(format!("cannot lock {} of shared memory", Size(memory.size())))
            .followed_by("; raise `ulimit -l`")
    })
}

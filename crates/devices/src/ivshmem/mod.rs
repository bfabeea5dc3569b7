//! QEMU's `ivshmem-doorbell`, revision 1: an [`IvshmemPlain`] with interrupts.

mod plain;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_link::ivshmem::{Client, Peers};
use tandem_spec::{Error, ErrorKind, Mode, Outcome};

use crate::bus::aligned_word;
use crate::delivery::{Bindings, Delivery, Ioeventfds};
use crate::host::{EventLoop, Host, Result, Space, Trap};
use crate::lifecycle::{Lifecycle, Snapshot};
use crate::observer::{Observers, Source, Step};
use crate::pci::vectors::{ALL, Vectors, VectorsState};
use crate::pci::{Bar, BarKind, Control, Description, Function, MsixTable, VectorState};
pub use plain::IvshmemPlain;

const REGISTER_BAR: usize = 0;
const MSIX_BAR: usize = 1;
const MEMORY_BAR: usize = 2;

const POSITION: u64 = 8;
const DOORBELL: u64 = 12;

/// KVM searches its ioeventfds one by one at each doorbell write, so their number is capped.
/// Doorbells beyond the cap exit to the VMM, which forwards them.
const MAX_IOEVENTFDS: usize = 1024;

/// The counters of one ivshmem device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct IvshmemStats {
    /// This device's mode.
    pub mode: Mode,
    /// The ID that the server gave it.
    pub id: u16,
    /// The size of the shared memory in bytes.
    pub shm_bytes: u64,
    /// The IDs of the other peers.
    pub peers: Vec<u16>,
    /// Doorbells that went out through the VMM, not through an ioeventfd.
    pub signals_sent_by_vmm: u64,
    /// Interrupts that came in through the VMM, not through an irqfd.
    pub signals_received_by_vmm: u64,
}

struct State {
    vectors: Vectors,
    peers: Peers,
    ioeventfds: Ioeventfds,
    registers: Option<u64>,
    sent: u64,
}

/// The device.
pub struct Ivshmem {
    host: Arc<dyn Host>,
    event_loop: Arc<dyn EventLoop>,
    client: Arc<Client>,
    plain: IvshmemPlain,
    mode: Mode,
    vector_count: u16,
    observers: Observers,
    state: Mutex<State>,
}

impl Ivshmem {
    /// Creates a device that tracks the peers of `client`, until the client stops observing or is
    /// disconnected.
    pub fn new(
        host: Arc<dyn Host>,
        event_loop: Arc<dyn EventLoop>,
        client: Arc<Client>,
        mode: Mode,
        observers: Observers,
    ) -> Result<Arc<Self>> {
        let vector_count = u16::try_from(client.vectors()).unwrap_or(1);
        let delivery = Delivery::choose(mode, !observers.is_empty());
        let state = Mutex::new(State {
            vectors: Vectors::new(host.clone(), vector_count, delivery.receive)
                .observed_by(observers.clone(), |vector| Some(Source::Vector(vector))),
            peers: Peers::new(),
            ioeventfds: Ioeventfds::new(delivery.send),
            registers: None,
            sent: 0,
        });
        let plain = IvshmemPlain::new(host.clone(), client.memory().clone());
        let device = Arc::new(Self {
            host,
            event_loop,
            client,
            plain,
            mode,
            vector_count,
            observers,
            state,
        });
        let this = Arc::downgrade(&device);
        let on_alarm = move || _ = this.upgrade().map(|it| it.state.lock().vectors.on_alarm());
        device.state.lock().vectors.allow_faults(&*device.event_loop, on_alarm)?;
        let observer = device.clone();
        device.client.observe(move |change| {
            let change = change.map_err(|error| Error::from_cause(ErrorKind::Host, error));
            if let Err(error) = change.and_then(|peers| Ok(observer.update_peers(peers)?)) {
                observer.host.shut_down(Outcome::Failed(error.about("ivshmem")));
            }
        });
        Ok(device)
    }

    /// The device's connection to the ivshmem server.
    pub fn client(&self) -> &Arc<Client> {
        &self.client
    }

    /// The counters so far.
    pub fn stats(&self) -> IvshmemStats {
        let (id, state) = (self.client.id(), self.state.lock());
        IvshmemStats {
            mode: self.mode,
            id,
            shm_bytes: self.client.memory().size(),
            peers: state.peers.keys().copied().filter(|&peer| peer != id).collect(),
            signals_sent_by_vmm: state.sent,
            signals_received_by_vmm: state.vectors.count_taken(ALL),
        }
    }

    /// The MSI-X control bits, and the vectors, as they are now.
    pub fn inspect(&self) -> (Control, Vec<VectorState>) {
        let vectors = &mut self.state.lock().vectors;
        (vectors.msix().control, vectors.states())
    }

    /// Connects any new vectors of our own, and binds ioeventfds for the current peers.
    fn update_peers(self: &Arc<Self>, peers: &Peers) -> Result {
        let state = &mut *self.state.lock();
        let own = peers.get(&self.client.id()).into_iter().flatten();
        for signal in own.skip(state.vectors.connected()) {
            let device = Arc::downgrade(self);
            let on_signal = move |vector| {
                device.upgrade().is_some_and(|it| it.state.lock().vectors.on_signal(vector))
            };
            state.vectors.connect(signal.clone(), &*self.event_loop, on_signal)?;
        }
        for (from, to, is_attached) in [(&state.peers, peers, false), (peers, &state.peers, true)] {
            for &id in from.keys().filter(|&&id| !to.contains_key(&id) && id != self.client.id()) {
                self.observers.notify(Step::Peer { id: Some(id), is_attached });
            }
        }
        state.peers.clone_from(peers);
        self.rebind(state)
    }

    fn rebind(&self, State { peers, ioeventfds, registers, .. }: &mut State) -> Result {
        ioeventfds.update(&*self.host, || {
            let Some(base) = *registers else { return Bindings::new() };
            let doorbells =
                peers.iter().flat_map(|(&peer, signals)| (u32::from(peer) << 16..).zip(signals));
            let trap =
                |value| Trap { space: Space::Memory, address: base + DOORBELL, value: Some(value) };
            let bound = doorbells.take(MAX_IOEVENTFDS);
            bound.map(|(value, signal)| (trap(value), signal.clone())).collect()
        })
    }

    /// Handles a doorbell write. A write for an unknown peer or vector is ignored.
    fn ring(&self, value: u32) {
        let [a, b, c, d] = value.to_le_bytes();
        let (peer, vector) = (u16::from_le_bytes([c, d]), u16::from_le_bytes([a, b]));
        let signal = self.client.doorbell(peer, vector.into());
        self.observers.notify(Step::Ring { peer, vector, is_heard: signal.is_some() });
        if let Some(signal) = signal {
            self.state.lock().sent += 1;
            signal.raise();
        }
    }
}

/// The MSI-X table and the pending interrupts. The device has no other state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IvshmemSnapshot(VectorsState);

impl Lifecycle for Ivshmem {
    fn reset(&self) -> Result {
        self.state.lock().vectors.reset()
    }

    fn quiesce(&self) -> Result {
        self.state.lock().vectors.set_quiesced(true)
    }

    fn resume(&self) -> Result {
        self.state.lock().vectors.set_quiesced(false)
    }
}

impl Snapshot for Ivshmem {
    type State = IvshmemSnapshot;

    fn save(&self) -> IvshmemSnapshot {
        IvshmemSnapshot(self.state.lock().vectors.save())
    }

    fn restore(&self, saved: &IvshmemSnapshot) -> Result {
        self.state.lock().vectors.restore(&saved.0)
    }
}

impl Function for Ivshmem {
    fn describe(&self) -> Description {
        let mut description = self.plain.describe();
        let table = Bar { index: MSIX_BAR, kind: BarKind::Memory32, size: MsixTable::BAR_SIZE };
        description.bars.insert(MSIX_BAR, table);
        Description { msix: Some((1, self.vector_count)), ..description }
    }

    fn set_control(&self, control: Control) -> Result {
        // QEMU with KVM interrupts without bus mastering, and drivers rely on that.
        let control = Control { bus_master: true, ..control };
        self.state.lock().vectors.change(|msix| msix.control = control)
    }

    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result {
        if bar != REGISTER_BAR {
            return self.plain.place_bar(bar, address);
        }
        let state = &mut *self.state.lock();
        state.registers = address;
        self.rebind(state)
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result {
        if bar == REGISTER_BAR && (aligned_word(offset, data).is_none() || offset > POSITION) {
            self.observers.bad_access(bar, offset, data, false);
        }
        match (bar, offset, aligned_word(offset, data)) {
            (MSIX_BAR, ..) => self.state.lock().vectors.read(offset, data),
            (REGISTER_BAR, POSITION, Some(_)) => {
                data.copy_from_slice(&u32::from(self.client.id()).to_le_bytes())
            }
            _ => self.plain.read_bar(bar, offset, data)?,
        }
        Ok(())
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result {
        let is_defined = match bar {
            MSIX_BAR => MsixTable::takes_write(offset, data),
            REGISTER_BAR => {
                aligned_word(offset, data).is_some() && matches!(offset, 0 | 4 | DOORBELL)
            }
            _ => true,
        };
        if !is_defined {
            self.observers.bad_access(bar, offset, data, true);
        }
        match (bar, offset, aligned_word(offset, data)) {
            (MSIX_BAR, ..) => self.state.lock().vectors.change(|msix| msix.write(offset, data))?,
            (REGISTER_BAR, DOORBELL, Some(value)) => self.ring(value),
            _ => self.plain.write_bar(bar, offset, data)?,
        }
        Ok(())
    }
}

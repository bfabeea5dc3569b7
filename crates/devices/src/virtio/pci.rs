//! The virtio 1 PCI transport.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_spec::Mode;

use super::common_config::{COMMON_SIZE, CommonConfig, DEVICE_STATUS};
use super::queues::QueuesSnapshot;
use super::window::Window;
use super::{Backend, BackendState, Identity};
use crate::delivery::{Delivery, Ioeventfds};
use crate::host::{EventLoop, Host, Line, Result, Space, Trap};
use crate::lifecycle::{Lifecycle, Snapshot};
use crate::pci::vectors::{ALL, Vectors, VectorsState};
use crate::pci::{self, Bar, BarKind, Control, Description, Function, MsixTable};

const REGISTER_BAR: usize = 0;
const MSIX_BAR: usize = 1;

/// Where each structure is in BAR 0.
const COMMON: u32 = 0x000;
const INTERRUPT_STATUS: u32 = 0x100;
const NOTIFY: u32 = 0x200;
const DEVICE_CONFIG: u32 = 0x400;

/// A [`Backend`] as a PCI function.
pub struct VirtioPci {
    host: Arc<dyn Host>,
    backend: Arc<dyn Backend>,
    identity: Identity,
    vector_count: u16,
    vectors: Mutex<Vectors>,
    ioeventfds: Mutex<Ioeventfds>,
    common_config: Mutex<CommonConfig>,
    window: Mutex<Window>,
    pin: OnceLock<Line>,
}

impl VirtioPci {
    /// Wraps `backend` in a transport that is in its reset state.
    pub fn new(
        host: Arc<dyn Host>,
        event_loop: &dyn EventLoop,
        backend: Arc<dyn Backend>,
    ) -> Result<Arc<Self>> {
        let interrupts = &backend.queues().interrupts;
        let vector_count = u16::try_from(interrupts.len()).unwrap_or(0);
        let Delivery { send, receive } = Delivery::choose(Mode::Both, false);
        let vectors = Vectors::new(host.clone(), vector_count, receive).in_any_order();
        let (identity, common_config) = (backend.identity(), Mutex::default());
        let device = Arc::new(Self {
            host,
            backend,
            identity,
            vector_count,
            vectors: Mutex::new(vectors),
            ioeventfds: Mutex::new(Ioeventfds::new(send)),
            common_config,
            window: Mutex::default(),
            pin: OnceLock::new(),
        });
        for signal in &device.backend.queues().interrupts {
            let this = Arc::downgrade(&device);
            let on_signal =
                move |source| this.upgrade().is_some_and(|it| it.vectors.lock().on_signal(source));
            device.vectors.lock().connect(signal.clone(), event_loop, on_signal)?;
        }
        let (this, due) = (Arc::downgrade(&device), device.backend.queues().pin_is_due.clone());
        let handler = move || {
            due.take();
            this.upgrade().inspect(|device| device.update_pin());
        };
        event_loop.watch(device.backend.queues().pin_is_due.clone(), Box::new(handler));
        Ok(device)
    }

    /// The pin is high for as long as the ISR status is set, unless the guest has turned it off.
    fn update_pin(&self) {
        let vectors = self.vectors.lock();
        let state = self.backend.queues().state.lock();
        let is_on = state.uses_pin && !vectors.msix().control.intx_disabled;
        if let Some(pin) = self.pin.get().filter(|_| !state.is_quiesced) {
            pin(is_on && state.has_interrupt);
        }
    }

    fn write_common(&self, offset: u64, data: &[u8]) {
        let (mut common_config, queues) = (self.common_config.lock(), self.backend.queues());
        if (offset, data) != (DEVICE_STATUS, &[0]) {
            return common_config.write(offset, data, self.identity.features, queues);
        }
        *common_config = CommonConfig::default();
        queues.reset();
        // The guest may reuse a request's buffers as soon as the reset is done.
        self.backend.finish_requests();
        self.backend.restore(&BackendState::default());
        self.vectors.lock().discard(ALL);
        self.update_pin();
    }
}

/// Builds a `virtio_pci_cap`, from its `cfg_type` field on, for a structure in BAR 0.
fn capability(kind: u8, offset: u32, length: u32, more: &[u8]) -> Vec<u8> {
    [&[kind, 0, 0, 0, 0], &offset.to_le_bytes()[..], &length.to_le_bytes(), more].concat()
}

/// Reads from `structure` at `offset`. Bytes past its end read as zero.
fn copy_from(structure: &[u8], offset: u64, data: &mut [u8]) {
    let bytes = structure.iter().skip(usize::try_from(offset).unwrap_or(usize::MAX));
    data.iter_mut().zip(bytes.chain(std::iter::repeat(&0))).for_each(|(out, &byte)| *out = byte);
}

/// The transport's registers, the queues' positions, and the interrupts that are held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VirtioSnapshot {
    common_config: CommonConfig,
    queues: QueuesSnapshot,
    vectors: VectorsState,
    backend: BackendState,
    window: Window,
}

impl Lifecycle for VirtioPci {
    fn reset(&self) -> Result {
        *self.common_config.lock() = CommonConfig::default();
        self.backend.queues().reset();
        self.backend.restore(&BackendState::default());
        *self.window.lock() = Window::default();
        self.update_pin();
        self.vectors.lock().reset()
    }

    fn quiesce(&self) -> Result {
        self.backend.queues().state.lock().is_quiesced = true;
        self.backend.finish_requests();
        self.vectors.lock().set_quiesced(true)
    }

    fn resume(&self) -> Result {
        self.vectors.lock().set_quiesced(false)?;
        self.backend.queues().state.lock().is_quiesced = false;
        self.update_pin();
        self.backend.notified();
        Ok(())
    }
}

impl Snapshot for VirtioPci {
    type State = VirtioSnapshot;

    fn save(&self) -> VirtioSnapshot {
        VirtioSnapshot {
            common_config: self.common_config.lock().clone(),
            queues: self.backend.queues().save(),
            vectors: self.vectors.lock().save(),
            backend: self.backend.save(),
            window: *self.window.lock(),
        }
    }

    fn restore(&self, saved: &VirtioSnapshot) -> Result {
        self.common_config.lock().clone_from(&saved.common_config);
        self.backend.queues().restore(&saved.queues)?;
        self.backend.restore(&saved.backend);
        *self.window.lock() = saved.window;
        self.vectors.lock().restore(&saved.vectors)
    }
}

impl Function for VirtioPci {
    fn describe(&self) -> Description {
        let bar = |index| Bar { index, kind: BarKind::Memory32, size: MsixTable::BAR_SIZE };
        let config_size =
            u32::try_from(self.identity.config.len()).unwrap_or(0).next_multiple_of(4);
        Description {
            id: (0x1af4, 0x1040 + u16::try_from(self.identity.kind).unwrap_or(0)),
            subsystem: pci::SUBSYSTEM,
            class: self.identity.class,
            revision: 1,
            bars: vec![bar(REGISTER_BAR), bar(MSIX_BAR)],
            msix: Some((1, self.vector_count)),
            vendor_capabilities: vec![
                capability(1, COMMON, COMMON_SIZE, &[]),
                capability(2, NOTIFY, 4, &[0; 4]),
                capability(3, INTERRUPT_STATUS, 4, &[]),
                capability(4, DEVICE_CONFIG, config_size, &[]),
                capability(5, 0, 0, &[0; 4]),
            ],
            has_interrupt_pin: true,
        }
    }

    fn set_control(&self, control: Control) -> Result {
        self.vectors.lock().change(|msix| msix.control = control)?;
        self.backend.queues().state.lock().uses_pin = !control.msix_enabled;
        self.update_pin();
        Ok(())
    }

    fn connect_pin(&self, line: Line) {
        self.pin.get_or_init(|| line);
    }

    fn read_config(&self, offset: usize, data: &mut [u8]) -> Result {
        if let Some(status) = pci::STATUS.checked_sub(offset).and_then(|at| data.get_mut(at))
            && self.backend.queues().state.lock().has_interrupt
        {
            *status |= pci::INTERRUPT_PENDING;
        }
        self.window.lock().read(offset, data, self)
    }

    fn write_config(&self, offset: usize, data: &[u8]) -> Result {
        self.window.lock().write(offset, data, self)
    }

    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result {
        let Some(doorbell) = self.backend.doorbell().filter(|_| bar == REGISTER_BAR) else {
            return Ok(());
        };
        let trap =
            |base| Trap { space: Space::Memory, address: base + u64::from(NOTIFY), value: None };
        let wanted = || address.map(|base| (trap(base), doorbell.clone())).into_iter().collect();
        self.ioeventfds.lock().update(&*self.host, wanted)
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result {
        if bar == MSIX_BAR {
            self.vectors.lock().read(offset, data);
        } else if offset == u64::from(INTERRUPT_STATUS) {
            let status = std::mem::take(&mut self.backend.queues().state.lock().has_interrupt);
            copy_from(&[status.into()], 0, data);
            self.update_pin();
        } else if let Some(within) = offset.checked_sub(DEVICE_CONFIG.into()) {
            copy_from(&self.identity.config, within, data);
        } else {
            let common =
                self.common_config.lock().bytes(self.identity.features, self.backend.queues());
            copy_from(&common, offset, data);
        }
        Ok(())
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result {
        if bar == MSIX_BAR {
            return self.vectors.lock().change(|msix| msix.write(offset, data));
        }
        if offset == u64::from(NOTIFY) {
            self.backend.notified();
        } else {
            self.write_common(offset, data);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::GuestAddress;

    use super::*;
    use crate::fake::{FakeHost, FakeLoop};
    use crate::ram::{PAGE, Ram};
    use crate::stream::Stream;
    use crate::virtio::console::VirtioConsole;

    #[test]
    fn a_reset_by_the_guest_drops_what_the_backend_holds() {
        let ram = Ram::from_ranges(&[(GuestAddress(0), PAGE)]).unwrap();
        let console = VirtioConsole::new(ram, Stream::new(true, None), "port").unwrap();
        let host = Arc::new(FakeHost::default());
        let device = VirtioPci::new(host, &FakeLoop::default(), console.clone()).unwrap();
        console.restore(&BackendState { unsent: [vec![1]].into(), ..BackendState::default() });
        device.write_bar(REGISTER_BAR, DEVICE_STATUS, &[0]).unwrap();
        assert_eq!(console.save(), BackendState::default());
    }
}

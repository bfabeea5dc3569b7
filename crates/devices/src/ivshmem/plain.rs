//! QEMU's `ivshmem-plain`, revision 1: a file as the guest's memory.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_link::SharedMemory;
use tandem_spec::Outcome;

use super::{MEMORY_BAR, REGISTER_BAR};
use crate::host::{Host, Result, move_memory};
use crate::pci::{self, Bar, BarKind, Control, Description, Function};

/// The device. It has no state of its own.
pub struct IvshmemPlain {
    host: Arc<dyn Host>,
    memory: Arc<SharedMemory>,
    address: Mutex<Option<u64>>,
}

impl IvshmemPlain {
    /// A device whose BAR 2 is `memory`.
    pub fn new(host: Arc<dyn Host>, memory: Arc<SharedMemory>) -> Self {
        Self { host, memory, address: Mutex::default() }
    }

    /// Where KVM emulates an instruction, it takes a page that the host cannot back for a device's
    /// register. Going through the file then either works or names the cause.
    fn through_file(&self, end: u64, access: impl FnOnce() -> io::Result<()>) {
        if end > self.memory.size() {
            return;
        }
        // A write past the end of the file would make it longer.
        if let Err(cause) = self.memory.check_backed(end).and_then(|()| access()) {
            self.host.shut_down(Outcome::Failed(SharedMemory::unbacked(cause)));
        }
    }
}

impl Function for IvshmemPlain {
    fn describe(&self) -> Description {
        Description {
            id: (0x1af4, 0x1110),
            subsystem: pci::SUBSYSTEM,
            class: 0x0500,
            revision: 1,
            bars: vec![
                Bar { index: REGISTER_BAR, kind: BarKind::Memory32, size: 256 },
                Bar { index: MEMORY_BAR, kind: BarKind::Memory64, size: self.memory.size() },
            ],
            ..Description::default()
        }
    }

    fn set_control(&self, _control: Control) -> Result {
        Ok(())
    }

    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result {
        if bar != MEMORY_BAR {
            return Ok(());
        }
        let old = std::mem::replace(&mut *self.address.lock(), address);
        move_memory(&*self.host, &self.memory, old, address)
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result {
        // The mask and status registers are only for INTx, which revision 1 does not have.
        data.fill(0);
        if bar == MEMORY_BAR {
            let end = offset + data.len() as u64;
            self.through_file(end, || self.memory.file().read_exact_at(data, offset));
        }
        Ok(())
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result {
        if bar == MEMORY_BAR {
            let end = offset + data.len() as u64;
            self.through_file(end, || self.memory.file().write_all_at(data, offset));
        }
        Ok(())
    }
}

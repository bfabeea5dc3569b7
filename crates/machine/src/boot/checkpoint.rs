//! Saving a boot whole, and putting it back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_devices::lifecycle::Snapshot;
use tandem_devices::stream::StreamSnapshot;
use tandem_spec::{Error, ErrorKind};

use super::Boot;
use crate::arch::VcpuState;
use crate::devices::DevicesSnapshot;
use crate::kvm::saved_ram::SavedRam;
use crate::kvm::vcpu::{Answer, Command};

/// All of a boot but its links. It fits any boot of the same plan.
#[derive(Serialize, Deserialize)]
pub struct BootCheckpoint {
    vcpus: Vec<Arc<VcpuState>>,
    clock: u64,
    tsc_khz: u32,
    devices: DevicesSnapshot,
    streams: Vec<StreamSnapshot>,
    ram: Arc<SavedRam>,
}

/// For both calls, the boot and its peers must be paused, and then their devices quiesced.
impl Boot {
    /// From now on, the host logs the guest's writes to its RAM.
    pub fn save(&self) -> Result<BootCheckpoint, Error> {
        let save = |vcpu| match self.ask(vcpu, Command::Save, None) {
            Some(Answer::Saved(state)) => Ok(state),
            other => Err(failure(other)),
        };
        Ok(BootCheckpoint {
            vcpus: (0..self.vcpus.count()).map(save).collect::<Result<_, _>>()?,
            clock: self.vm.clock()?,
            tsc_khz: self.tsc_khz,
            devices: self.devices.save(),
            streams: self.devices.streams().map(|stream| stream.save()).collect(),
            ram: self.vm.ram_saver.save()?,
        })
    }

    /// The links must have been restored. The vCPUs come last, so that their local APICs forget any
    /// interrupt that a device sends on its way back.
    pub fn restore(&self, saved: &BootCheckpoint) -> Result<(), Error> {
        self.vm.hooks.gate.end_stall();
        self.vm.ram_saver.restore(&saved.ram)?;
        self.devices.restore(&saved.devices)?;
        self.devices.streams().zip(&saved.streams).for_each(|(stream, it)| stream.restore(it));
        // The counters were saved one after another. All get the highest, so that none goes back.
        let tsc = saved.vcpus.iter().map(|vcpu| vcpu.tsc).max().unwrap_or(0);
        for (vcpu, state) in saved.vcpus.iter().enumerate() {
            match self.ask(vcpu, Command::Restore(state.clone(), tsc), None) {
                Some(Answer::Done) => {}
                other => return Err(failure(other)),
            }
        }
        Ok(self.vm.set_clock(saved.clock)?)
    }
}

impl Boot {
    /// Whether a guest that has measured the counter's rate on another host keeps time here. A host
    /// measures it anew at each of its own boots, and never gets quite the same.
    pub fn has_same_tsc_rate(&self, saved: &BootCheckpoint) -> bool {
        self.tsc_khz.abs_diff(saved.tsc_khz) <= self.tsc_khz / 200
    }
}

fn failure(answer: Option<Answer>) -> Error {
    match answer {
        Some(Answer::Failed(error)) => error.into(),
        _ => Error::new(ErrorKind::Ended, "the guest has ended"),
    }
}

//! Looking into a boot, for a debugger or a post-mortem.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tandem_devices::ivshmem::Ivshmem;
use tandem_spec::Outcome;

use super::Boot;
use crate::arch::{self, VcpuView};
use crate::kvm::physical::PhysicalMemory;
use crate::kvm::vcpu::{Answer, Command, PendingAnswer};
use crate::virtualization::Virtualization;

/// A vCPU that has not answered after this time, while a console is full, waits for its reader.
const WAITING_FOR_READER: Duration = Duration::from_millis(500);

/// What a guest's clocks have shown at one moment.
pub(super) struct Clocks {
    kvmclock: u64,
    tsc: u64,
}

impl Boot {
    /// Each vCPU as it is now, or as the boot's end has left it. A running vCPU stops for a moment.
    /// One that waits for a console's reader is left waiting, and has no view.
    pub fn vcpus(&self) -> Vec<Option<VcpuView>> {
        if let ended @ [_, ..] = self.vcpus.ended() {
            return ended.iter().map(|fd| VcpuView::read(fd.as_ref()?).ok()).collect();
        }
        let pending = self.send_to_all(|| Command::Inspect);
        let give_up = Instant::now() + WAITING_FOR_READER;
        let is_blocked = || self.devices.serial_streams.iter().any(|stream| !stream.has_room());
        let view = |pending: &PendingAnswer| loop {
            match pending.wait(Some(give_up.max(Instant::now() + WAITING_FOR_READER / 50))) {
                Some(Answer::View(view)) => break Some(*view),
                None if !is_blocked() && !self.status.is_over() => {}
                _ => break None,
            }
        };
        pending.iter().map(view).collect()
    }

    /// Gives one vCPU a command. `None` if there is no such vCPU, or no answer by `deadline`.
    pub fn ask(&self, vcpu: usize, command: Command, deadline: Option<Instant>) -> Option<Answer> {
        let pending = self.vcpus.send(vcpu, command)?;
        self.while_consoles_unblocked(|| pending.wait(deadline))
    }

    /// The RAM and the shared memory.
    pub fn memory(&self) -> PhysicalMemory<'_> {
        PhysicalMemory(&self.vm.slots)
    }

    /// The ivshmem devices that have doorbells, in the order of their slots.
    pub fn ivshmem(&self) -> &[Arc<Ivshmem>] {
        &self.devices.ivshmem
    }

    /// Lets a crash end the boot, after a debugger has seen it.
    pub fn end(&self, outcome: Outcome) {
        self.status.end(outcome);
    }

    /// The vCPU whose crash has ended the boot.
    pub fn crashed_vcpu(&self) -> Option<usize> {
        self.vm.crashed_vcpu.get().copied()
    }

    /// Call after setting [`Hooks::is_held`](crate::Hooks::is_held). When this returns, no guest code
    /// runs. Unlike a pause, a hold is hidden from the guest's clocks.
    pub fn hold(&self) {
        self.ask_all(|| Command::CheckHold);
        let mut clocks = self.held_at.lock();
        if clocks.is_none() && self.unstarted.is_none() {
            let tsc = self.vcpus().iter().flatten().map(|view| view.tsc).max();
            *clocks = self.vm.clock().ok().zip(tsc).map(|(kvmclock, tsc)| Clocks { kvmclock, tsc });
        }
    }

    /// Ends a hold. Where KVM refuses to set a clock back, the guest sees the time that has passed.
    pub fn release(&self) {
        if let Some(Clocks { kvmclock, tsc }) = self.held_at.lock().take() {
            // A software KVM gives its guests the host's own counter.
            if arch::virtualization() != Virtualization::Software {
                self.ask_all(|| Command::SetTsc(tsc));
            }
            let _ = self.vm.set_clock(kvmclock);
        }
        self.vm.hooks.is_held.store(false, Ordering::SeqCst);
        self.send_to_all(|| Command::CheckHold);
    }
}

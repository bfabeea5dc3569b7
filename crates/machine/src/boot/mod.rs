//! One boot, from the making of its VM to the end of its threads.

mod checkpoint;
mod inspect;

use std::sync::Arc;
use std::thread::JoinHandle;

use kvm_ioctls::VcpuFd;
use parking_lot::Mutex;
use tandem_devices::bus::Bus;
use tandem_devices::lifecycle::Snapshot;
use tandem_devices::mailbox::Mailbox;
use tandem_os::{Context, EventFlag, OsError, Role, Worker};
use tandem_spec::{Error, Outcome};

use crate::arch;
use crate::debug::Stop;
use crate::devices::{AgentPorts, BootResources, DeviceHandles, DevicesSnapshot};
use crate::event_loop::EventLoop;
use crate::kvm::vcpu::{Command, PendingAnswer, Vcpus};
use crate::kvm::vm::Vm;
use crate::memory::{self, FaultClock};
use crate::plan::BootPlan;
use crate::stats::Stats;
use crate::status::BootStatus;
use crate::tuning::pin_this_thread;
pub use checkpoint::BootCheckpoint;
use inspect::Clocks;

/// A KVM VM with its RAM, vCPU threads and devices. Dropping it stops the threads and frees it all.
pub struct Boot {
    status: Arc<BootStatus>,
    /// What [`Self::start`] gives to the threads.
    unstarted: Option<(Vec<VcpuFd>, EventLoop)>,
    vcpus: Vcpus,
    event_thread: Option<JoinHandle<()>>,
    faults: Option<Arc<FaultClock>>,
    fault_reader: Option<Worker>,
    held_at: Mutex<Option<Clocks>>,
    /// The rate of the time-stamp counter, if KVM knows it.
    tsc_khz: u32,
    devices: DeviceHandles,
    vm: Arc<Vm>,
}

impl Boot {
    /// Loads the kernel and makes the VM. No guest code runs before [`Self::start`].
    pub fn new(plan: &BootPlan, resources: BootResources) -> Result<Self, Error> {
        let BootPlan { kvm, platform, tuning, .. } = plan;
        let ram = platform.kernel.load()?;
        memory::tune(&ram, tuning)?;
        let status = Arc::new(BootStatus::new()?);
        let vm = Arc::new(Vm::new(kvm, ram, status.clone(), resources.hooks.clone())?);
        if let Some(nanoseconds) = tuning.host_halt_poll_ns {
            vm.set_halt_poll(nanoseconds)?;
        }
        let (event_loop, registrar) = EventLoop::new(status.clone(), tuning.poll_events)?;
        let devices = DeviceHandles::new(plan, &vm, registrar, resources)?;
        // The devices have mapped their memory by now. After the next step, KVM would make each new
        // mapping wait for milliseconds.
        let vcpu_fds = vm.create_vcpus(platform, tuning)?;
        Ok(Self {
            status,
            tsc_khz: vcpu_fds.first().map_or(0, arch::tsc_khz),
            unstarted: Some((vcpu_fds, event_loop)),
            vcpus: Vcpus::new()?,
            event_thread: None,
            faults: FaultClock::new(),
            fault_reader: None,
            held_at: Mutex::new(None),
            devices,
            vm,
        })
    }

    /// Starts the threads. With `is_paused`, the vCPUs wait before their first instruction.
    pub fn start(&mut self, plan: &BootPlan, is_paused: bool) -> Result<(), OsError> {
        let Some((vcpu_fds, event_loop)) = self.unstarted.take() else { return Ok(()) };
        self.set_consoles_unblocked(false);
        for (index, fd) in vcpu_fds.into_iter().enumerate() {
            let host_cpu = plan.tuning.vcpu_cpus.get(index).copied();
            let pin = move || pin_this_thread(host_cpu.as_slice());
            self.vcpus.spawn(
                fd,
                &self.vm,
                self.devices.board.vcpu_devices.clone(),
                is_paused,
                pin,
            )?;
        }
        let (status, host_cpus) = (self.status.clone(), plan.tuning.event_loop_cpus.clone());
        let thread = tandem_sandbox::spawn("tandem-events", Role::Events, move || {
            status.guard(|| pin_this_thread(&host_cpus).and_then(|()| event_loop.run()));
        });
        self.event_thread = Some(thread.context("start the event loop's thread")?);
        if let Some(clock) = &self.faults {
            self.vcpus.thread_ids().for_each(|thread| clock.watch(thread));
            self.fault_reader = Some(clock.start()?);
        }
        if let Some(stops) = &self.vm.hooks.stops {
            stops.report(0, Stop::Booted);
        }
        Ok(())
    }

    /// Raised when the boot is over, because the guest ended it or a thread failed.
    pub fn over(&self) -> Arc<EventFlag> {
        self.status.over.clone()
    }

    /// Whether the boot has threads, and is not over.
    pub fn is_running(&self) -> bool {
        self.unstarted.is_none() && !self.status.is_over()
    }

    /// Stops the threads and says how the boot ended: as `otherwise`, unless it was over already.
    pub fn stop(&mut self, otherwise: Outcome) -> Outcome {
        self.status.end(otherwise.clone());
        self.set_consoles_unblocked(true);
        self.vcpus.join();
        // The thread reports its own failures as the outcome.
        let _ = self.event_thread.take().map(JoinHandle::join);
        self.devices.stop_following_links();
        self.devices.agent.iter().flat_map(|it| &it.streams).for_each(|stream| stream.close());
        arch::detect_panic_reset(self.status.outcome().unwrap_or(otherwise), self.vm.ram())
    }

    /// Call after [`Self::stop`] if another boot will take the links over. It detaches this VM's
    /// irqfds, which would swallow that boot's signals for as long as the VM takes to die.
    pub fn release_links(&self) -> Result<(), OsError> {
        self.devices.on_links().try_for_each(|device| device.reset())
    }

    /// When this returns, no guest code runs and no instruction is half done.
    pub fn pause(&self) {
        self.ask_all(|| Command::Pause);
    }

    /// Ends a pause. It does not wait for the vCPUs.
    pub fn resume(&self) {
        self.send_to_all(|| Command::Resume);
    }

    /// All the devices as one, to reset, quiesce, save or restore while the boot is paused.
    pub fn devices(&self) -> &dyn Snapshot<State = DevicesSnapshot> {
        &self.devices
    }

    /// The mailboxes, in the order of their slots.
    pub fn mailboxes(&self) -> &[Arc<Mailbox>] {
        &self.devices.mailboxes
    }

    /// `None` for a guest that has no agent. The streams close when the boot stops.
    pub fn agent(&self) -> Option<&AgentPorts> {
        self.devices.agent.as_ref()
    }

    /// The bus, whose list of unanswered accesses is in the counters.
    pub fn bus(&self) -> &Arc<Bus> {
        &self.devices.board.vcpu_devices.bus
    }

    /// This boot's counters, without its use of memory, which takes a scan of the page map.
    pub fn counters(&self) -> Stats {
        Stats::gather(&self.status.counters, &self.devices, self.faults.as_deref())
    }

    /// This boot's counters, with its use of memory.
    pub fn stats(&self) -> Stats {
        let mut stats = self.counters();
        (stats.memory.resident_bytes, stats.memory.swapped_bytes) = memory::usage(self.vm.ram());
        stats
    }

    fn ask_all(&self, command: impl Fn() -> Command) {
        let pending = self.send_to_all(command);
        self.while_consoles_unblocked(|| pending.iter().for_each(|it| _ = it.wait(None)));
    }

    fn send_to_all(&self, command: impl Fn() -> Command) -> Vec<PendingAnswer<'_>> {
        (0..).map_while(|vcpu| self.vcpus.send(vcpu, command())).collect()
    }

    /// A vCPU that waits for a console's reader could not answer a command. Send the command first,
    /// so that the vCPU finishes only the access that it is in.
    fn while_consoles_unblocked<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.set_consoles_unblocked(true);
        let result = wait();
        self.set_consoles_unblocked(false);
        result
    }

    fn set_consoles_unblocked(&self, is_unblocked: bool) {
        self.devices.serial_streams.iter().for_each(|stream| stream.set_unblocked(is_unblocked));
    }
}

impl Drop for Boot {
    fn drop(&mut self) {
        self.stop(Outcome::Stopped);
    }
}

#[cfg(test)]
mod tests;

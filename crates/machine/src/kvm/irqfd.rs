//! Attaching an irqfd so that no signal arrives twice.
//!
//! KVM starts to listen, and then looks whether the eventfd is raised already. A signal that comes
//! just between the two is delivered by the listener at once, and for the look a second time, a
//! little later, from a work queue. Two such interrupts merge into one if their CPU does not run in
//! between, so the vCPUs stay out of the guest until that queue has been worked off.

use kvm_ioctls::VmFd;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tandem_devices::host::{Result, Route};
use tandem_os::{Context, EventFlag};

use super::vcpu::Vcpus;

pub(super) struct Attacher {
    /// An eventfd on a route that leads nowhere.
    fence: Mutex<(EventFlag, Route)>,
}

impl Attacher {
    /// Nothing else may use `unrouted`.
    pub(super) fn new(unrouted: Route) -> Result<Self> {
        let fence = EventFlag::new()?;
        Ok(Self { fence: Mutex::new((fence, unrouted)) })
    }

    pub(super) fn attach(
        &self,
        vm: &VmFd,
        vcpus: &Vcpus,
        route: Route,
        signal: &EventFlag,
    ) -> Result {
        let (fence, unrouted) = &*self.fence.lock();
        let attach = || {
            vm.register_irqfd(signal.eventfd(), route.0)?;
            // The fence's work goes into the same queue, after ours, and detaching waits for it.
            fence.raise();
            vm.register_irqfd(fence.eventfd(), unrouted.0)?;
            vm.unregister_irqfd(fence.eventfd(), unrouted.0)
        };
        vcpus.outside_guest(|| on_one_cpu(attach)).context("attach an irqfd")
    }
}

/// Each CPU has a work queue of its own.
fn on_one_cpu<T>(work: impl FnOnce() -> T) -> T {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).and_then(|allowed| {
        let mut current = CpuSet::new();
        current.set(sched_getcpu()?)?;
        sched_setaffinity(this_thread, &current).map(|()| allowed)
    });
    let result = work();
    // Where a thread may not choose its CPU, it is seldom moved in these microseconds.
    let _ = allowed.and_then(|allowed| sched_setaffinity(this_thread, &allowed));
    result
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::time::{Duration, Instant};

    use tandem_devices::host::{Interrupts, Msi};
    use vm_memory::GuestMemoryMmap;

    use super::*;
    use crate::kvm::vm::Vm;
    use crate::run::Run;

    /// In the local APIC: the request bit of vector 0x40, and the bit that turns it on.
    const REQUESTED: usize = 0x220;
    const ENABLED: usize = 0xf1;

    /// No guest runs. The test takes the interrupt in its place, just after the attach, and looks
    /// for a second after the detach.
    #[test]
    fn a_signal_during_an_attach_arrives_exactly_once() {
        let vm = Vm::new(
            &crate::kvm::open().unwrap(),
            GuestMemoryMmap::new(),
            Arc::new(Run::new().unwrap()),
        )
        .unwrap();
        vm.fd.create_irq_chip().unwrap();
        let vcpu = vm.fd.create_vcpu(0).unwrap();
        let take_interrupt = || {
            let mut apic = vcpu.get_lapic().unwrap();
            apic.regs[ENABLED] = 1;
            let was_requested = std::mem::take(&mut apic.regs[REQUESTED]) != 0;
            vcpu.set_lapic(&apic).map(|()| was_requested).unwrap()
        };
        take_interrupt();
        let (route, signal) = (vm.new_route(), EventFlag::new().unwrap());
        vm.set_route(route, Msi { address: 0xfee0_0000, data: 0x40 }).unwrap();

        let (is_due, end) = (AtomicBool::new(false), Instant::now() + Duration::from_secs(2));
        let await_due = |wanted| {
            while is_due.load(SeqCst) != wanted && Instant::now() < end {
                std::thread::yield_now();
            }
            Instant::now() < end
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Sweeps the signal across the attach.
                for delay in (0..8000).step_by(13).cycle().take_while(|_| await_due(true)) {
                    let at = Instant::now() + Duration::from_nanos(delay);
                    while Instant::now() < at {}
                    signal.raise();
                    is_due.store(false, SeqCst);
                }
            });
            loop {
                is_due.store(true, SeqCst);
                vm.attach(route, &signal).unwrap();
                signal.take();
                if !await_due(false) {
                    break;
                }
                let first = take_interrupt();
                vm.detach(route, &signal).unwrap();
                assert_eq!([first, take_interrupt()], [true, false]);
            }
        });
    }
}

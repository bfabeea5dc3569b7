//! Attaching an irqfd so that no signal arrives twice.
//!
//! To attach an irqfd, KVM first listens to the eventfd, and then checks whether it is raised
//! already. A signal that comes between the two steps is delivered twice: by the listener at once,
//! and for the check a little later, from a work queue. The local APIC merges two such interrupts
//! if its CPU does not run in between. So the vCPUs stay out of the guest until that work is done.

use kvm_ioctls::VmFd;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tandem_devices::host::{Msi, Result, Route};
use tandem_os::{Context, EventFlag};

use super::gate::Gate;
use super::pacer::Pacer;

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
        gate: &Gate,
        pacer: &Pacer,
        irqfds: &[(Route, Msi, &EventFlag)],
    ) -> Result {
        let (fence, unrouted) = &*self.fence.lock();
        let attach = || {
            for (route, _, signal) in irqfds {
                vm.register_irqfd(signal.eventfd(), route.0)?;
            }
            // The fence's work goes into the same queue, after ours, and detaching waits for it.
            fence.raise();
            vm.register_irqfd(fence.eventfd(), unrouted.0)?;
            pacer.pace(|| vm.unregister_irqfd(fence.eventfd(), unrouted.0))
        };
        gate.while_closed(|| on_one_cpu(attach)).context("attach an irqfd")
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

    use kvm_ioctls::VcpuFd;
    use tandem_devices::host::Interrupts;
    use tandem_devices::ram::Ram;

    use super::*;
    use crate::kvm::vm::Vm;
    use crate::status::BootStatus;

    /// In the local APIC: the request bit of vector 0x40, and the bit that turns the APIC on.
    const REQUESTED: usize = 0x220;
    const ENABLED: usize = 0xf1;
    const MESSAGE: Msi = Msi { address: 0xfee0_0000, data: 0x40 };

    /// A VM in which no guest runs. The tests take its interrupts in the guest's place.
    struct Rig {
        vm: Vm,
        vcpu: VcpuFd,
        route: Route,
        signal: EventFlag,
    }

    impl Rig {
        fn new() -> Self {
            let (kvm, status) = (crate::kvm::open().unwrap(), BootStatus::new().unwrap());
            let vm =
                Vm::new(&Arc::new(kvm), Ram::new(), Arc::new(status), Default::default()).unwrap();
            crate::arch::create_local_apics(&vm.slots.fd).unwrap();
            let (vcpu, route) = (vm.slots.fd.create_vcpu(0).unwrap(), vm.new_route());
            vm.set_route(route, MESSAGE).unwrap();
            let rig = Self { vm, vcpu, route, signal: EventFlag::new().unwrap() };
            rig.take_interrupt();
            rig
        }

        fn take_interrupt(&self) -> bool {
            let mut apic = self.vcpu.get_lapic().unwrap();
            apic.regs[ENABLED] = 1;
            let was_requested = std::mem::take(&mut apic.regs[REQUESTED]) != 0;
            self.vcpu.set_lapic(&apic).map(|()| was_requested).unwrap()
        }

        /// Whether an interrupt is there now, and whether one comes later. Detaching waits for it.
        fn now_and_later(&self) -> [bool; 2] {
            let now = self.take_interrupt();
            self.vm.detach(self.route, &self.signal).unwrap();
            [now, self.take_interrupt()]
        }
    }

    /// A raised eventfd takes the same late path through the work queue as the second delivery of
    /// the race. A bare KVM_IRQFD takes turns with our attach, and the test goes on until that has
    /// been caught late often enough to show that ours would have been.
    #[test]
    fn an_attach_returns_only_after_the_work_queue_has_delivered() {
        let (rig, deadline) = (Rig::new(), Instant::now() + Duration::from_secs(120));
        let mut caught_late = 0;
        while caught_late < 20 {
            assert!(Instant::now() < deadline, "only {caught_late} rounds could tell");
            rig.signal.raise();
            rig.vm.slots.fd.register_irqfd(rig.signal.eventfd(), rig.route.0).unwrap();
            caught_late += u32::from(rig.now_and_later() != [true, false]);

            rig.signal.raise();
            rig.vm.attach(&[(rig.route, MESSAGE, &rig.signal)]).unwrap();
            assert_eq!(rig.now_and_later(), [true, false]);
        }
    }

    /// The test goes on until many signals have come before KVM listened, and many after.
    #[test]
    fn a_signal_during_an_attach_arrives_exactly_once() {
        let (rig, deadline) = (Rig::new(), Instant::now() + Duration::from_secs(120));
        let (is_due, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
        let await_due = |wanted| {
            while is_due.load(SeqCst) != wanted
                && !is_over.load(SeqCst)
                && Instant::now() < deadline
            {
                std::thread::yield_now();
            }
            is_due.load(SeqCst) == wanted
        };
        let (mut before_and_after, mut wrong) = ([0; 2], None);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Sweeps the signal across the attach.
                for delay in (0..8000).step_by(13).cycle().take_while(|_| await_due(true)) {
                    let at = Instant::now() + Duration::from_nanos(delay);
                    while Instant::now() < at {}
                    rig.signal.raise();
                    is_due.store(false, SeqCst);
                }
            });
            while before_and_after.iter().any(|&count| count < 200) && wrong.is_none() {
                is_due.store(true, SeqCst);
                // With one free CPU, only this lets a signal come first.
                if before_and_after[0] + 1000 < before_and_after[1] {
                    std::thread::yield_now();
                }
                rig.vm.attach(&[(rig.route, MESSAGE, &rig.signal)]).unwrap();
                // KVM empties the eventfd only for a signal that it has listened to.
                before_and_after[usize::from(!rig.signal.take())] += 1;
                if !await_due(false) || Instant::now() > deadline {
                    break;
                }
                wrong = Some(rig.now_and_later()).filter(|&seen| seen != [true, false]);
            }
            is_over.store(true, SeqCst);
        });
        assert_eq!(wrong, None);
        assert!(before_and_after.iter().all(|&count| count >= 200), "{before_and_after:?}");
    }
}

//! One thread for each vCPU: how it is run, held and stopped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;
use nix::libc::{EAGAIN, EINTR};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tandem_devices::bus::Bus;
use tandem_devices::host::Result;
use tandem_os::Context;
use tandem_sandbox::Role;

use super::exit::{self, Next};
use super::kick;
use crate::run::Run;
use crate::x86::{self, halt_guard};

/// One kick may come just before KVM_RUN, or before a write that a peer has blocked.
const KICK_AGAIN: Duration = Duration::from_millis(2);
/// A vCPU that stays this long in a device waits for a reader or a peer, and runs no guest code.
const STUCK_IN_DEVICE: Duration = Duration::from_millis(500);

/// A vCPU's registers, by name.
pub type Registers = Vec<(&'static str, u64)>;

enum Phase {
    Running,
    Held(Registers),
    Done,
}

struct Thread {
    handle: JoinHandle<()>,
    phase: Phase,
    is_in_guest: Arc<AtomicBool>,
}

/// All the vCPUs of a machine.
#[derive(Default)]
pub(crate) struct Vcpus {
    /// While there is one, no vCPU enters the guest.
    holds: AtomicUsize,
    threads: Mutex<Vec<Thread>>,
    changed: Condvar,
}

impl Vcpus {
    /// Call once before [`Self::spawn`], on a thread that no sandbox confines to its role.
    pub(crate) fn prepare_process() -> Result {
        kick::install()
    }

    /// The new thread calls `prepare` first.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        mut vcpu: VcpuFd,
        bus: Arc<Bus>,
        run: Arc<Run>,
        prepare: impl FnOnce() -> Result + Send + 'static,
    ) -> Result {
        let mut threads = self.threads.lock();
        let (index, is_in_guest) = (threads.len(), Arc::new(AtomicBool::new(false)));
        let (vcpus, flag) = (self.clone(), is_in_guest.clone());
        let handle = tandem_sandbox::spawn(&format!("tandem-vcpu{index}"), Role::Vcpu, move || {
            run.guard(|| {
                prepare()
                    .and_then(|()| vcpus.drive(index, &mut vcpu, &flag, &bus, &run))
                    .unwrap_or_else(|e| run.end(e))
            });
            vcpus.threads.lock()[index].phase = Phase::Done;
            vcpus.changed.notify_all();
        });
        threads.push(Thread {
            handle: handle.context("start a vCPU's thread")?,
            phase: Phase::Running,
            is_in_guest,
        });
        Ok(())
    }

    /// Keeps the guest from running until [`Self::release`]. Returns each vCPU's registers; none
    /// for one that is stuck in a device.
    pub(crate) fn hold(&self) -> Vec<Registers> {
        self.holds.fetch_add(1, SeqCst);
        let (mut threads, started) = (self.threads.lock(), Instant::now());
        self.kick_while(&mut threads, |thread| {
            matches!(thread.phase, Phase::Running)
                && (thread.is_in_guest.load(SeqCst) || started.elapsed() < STUCK_IN_DEVICE)
        });
        let registers =
            |it: &Thread| if let Phase::Held(all) = &it.phase { all.clone() } else { Vec::new() };
        threads.iter().map(registers).collect()
    }

    /// Runs `work` while no vCPU is in the guest. Unlike a hold it waits for no device, so a vCPU
    /// may call it.
    pub(super) fn outside_guest<T>(&self, work: impl FnOnce() -> T) -> T {
        self.holds.fetch_add(1, SeqCst);
        self.kick_while(&mut self.threads.lock(), |thread| thread.is_in_guest.load(SeqCst));
        let result = work();
        self.release();
        result
    }

    pub(crate) fn release(&self) {
        let _threads = self.threads.lock();
        self.holds.fetch_sub(1, SeqCst);
        self.changed.notify_all();
    }

    /// Call once the run is over.
    pub(crate) fn join(&self) {
        let mut threads = self.threads.lock();
        self.changed.notify_all();
        self.kick_while(&mut threads, |thread| !matches!(thread.phase, Phase::Done));
        threads.drain(..).for_each(|thread| _ = thread.handle.join());
    }

    fn kick_while(&self, threads: &mut MutexGuard<Vec<Thread>>, is_late: impl Fn(&Thread) -> bool) {
        while threads.iter().filter(|it| is_late(it)).inspect(|it| kick::kick(&it.handle)).count()
            > 0
        {
            self.changed.wait_for(threads, KICK_AGAIN);
        }
    }

    fn drive(
        &self,
        index: usize,
        vcpu: &mut VcpuFd,
        is_in_guest: &AtomicBool,
        bus: &Bus,
        run: &Run,
    ) -> Result {
        kick::allow_on_this_thread()?;
        let guard = halt_guard::period().map(kick::Ticker::start).transpose()?;
        while !run.is_over() {
            // Set before the look at `holds`, so that one of the two sides sees the other.
            is_in_guest.store(true, SeqCst);
            let exit = (self.holds.load(SeqCst) == 0).then(|| vcpu.run());
            is_in_guest.store(false, std::sync::atomic::Ordering::Release);
            match exit {
                None => self.stay_held(index, x86::hold(vcpu)?, run),
                Some(Err(error)) if matches!(error.errno(), EINTR | EAGAIN) => {
                    guard.iter().try_for_each(|_| halt_guard::wake(vcpu))?;
                }
                Some(exit) => {
                    match exit::handle(exit.context("run a vCPU")?, bus, &run.counters)? {
                        Next::Resume => {}
                        Next::Ports => x86::serve_ports(vcpu, bus)?,
                        Next::End(ending) => run.end(ending),
                        Next::Stuck(why) => run.end(x86::cannot_run(vcpu, &why)),
                    }
                }
            }
        }
        Ok(())
    }

    fn stay_held(&self, index: usize, registers: Registers, run: &Run) {
        let mut threads = self.threads.lock();
        threads[index].phase = Phase::Held(registers);
        self.changed.notify_all();
        self.changed.wait_while(&mut threads, |_| self.holds.load(SeqCst) > 0 && !run.is_over());
        threads[index].phase = Phase::Running;
    }
}

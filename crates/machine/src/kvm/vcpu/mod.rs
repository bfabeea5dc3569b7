//! The vCPU threads of a boot, and the commands that they take.

mod exit;
mod thread;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use kvm_ioctls::VcpuFd;
use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use tandem_devices::host::Result;
use tandem_os::{Context, OsError, Role};

use super::kick;
use super::vm::Vm;
use crate::arch::{Registers, VcpuDevices, VcpuState, VcpuView};
use crate::debug::{Motion, Watch};
use thread::VcpuThread;

/// What a vCPU's thread can be told. It first finishes the device access that it is in, so no
/// command meets an instruction that is half done.
pub enum Command {
    /// Run no guest code until [`Resume`](Self::Resume).
    Pause,
    /// Leave the guest or the wait for a command, and read [`Hooks::is_held`](crate::Hooks::is_held) again.
    CheckHold,
    /// Go on.
    Resume,
    /// Answer with what a debugger sees.
    Inspect,
    /// Set the registers.
    WriteRegisters(Box<Registers>),
    /// Set the time-stamp counter.
    SetTsc(u64),
    /// Go on from a [`Stop`](crate::Stop) in this way, and with these debug registers. A pause still holds.
    Debug(Motion, Vec<Watch>),
    /// Answer with all of the vCPU's state.
    Save,
    /// Put a saved state back, with this time-stamp counter. The first vCPU must be told before the others.
    Restore(Arc<VcpuState>, u64),
}

/// What a vCPU's thread says to a [`Command`].
#[derive(Debug)]
pub enum Answer {
    /// The command is carried out.
    Done,
    /// For [`Command::Inspect`].
    View(Box<VcpuView>),
    /// For [`Command::Save`].
    Saved(Arc<VcpuState>),
    /// KVM refused. The vCPU goes on as before.
    Failed(OsError),
}

/// A command, and where its answer goes.
type Request = (Command, Sender<Answer>);

struct VcpuHandle {
    thread: JoinHandle<()>,
    /// The thread holds the lock until it ends.
    fd: Arc<Mutex<VcpuFd>>,
    requests: Sender<Request>,
    /// The thread sends its ID, and holds the sender until it ends.
    alive: Mutex<Receiver<Pid>>,
}

/// Both lists are in the order of the vCPUs.
#[derive(Default)]
pub(crate) struct Vcpus {
    running: Vec<VcpuHandle>,
    ended: Vec<Option<VcpuFd>>,
}

/// A command that has been sent.
pub(crate) struct PendingAnswer<'a> {
    thread: &'a JoinHandle<()>,
    answer: Receiver<Answer>,
}

impl Vcpus {
    pub(crate) fn new() -> Result<Self> {
        kick::install_handler().map(|()| Self::default())
    }

    /// Starts the next vCPU's thread, which calls `prepare` first.
    pub(crate) fn spawn(
        &mut self,
        fd: VcpuFd,
        vm: &Arc<Vm>,
        devices: VcpuDevices,
        is_paused: bool,
        prepare: impl FnOnce() -> Result + Send + 'static,
    ) -> Result {
        let ((requests, received), (id, alive)) = (mpsc::channel(), mpsc::channel());
        let (vm, index, parked) = (vm.clone(), self.running.len(), Arc::new(Mutex::new(fd)));
        let (name, fd) = (format!("tandem-vcpu{index}"), parked.clone());
        let thread = tandem_sandbox::spawn(&name, Role::Vcpu, move || {
            let _ = id.send(gettid());
            vm.status.guard(|| {
                prepare()?;
                VcpuThread::new(&mut fd.lock(), index, &vm, devices, is_paused).run(&received)
            });
        });
        let thread = thread.context("start a vCPU's thread")?;
        self.running.push(VcpuHandle { thread, fd: parked, requests, alive: Mutex::new(alive) });
        Ok(())
    }

    pub(crate) fn count(&self) -> usize {
        self.running.len()
    }

    /// Waits for each thread's ID. Call it only once: each thread sends its ID one time, so a second
    /// call would block until the threads end.
    pub(crate) fn thread_ids(&self) -> impl Iterator<Item = Pid> {
        self.running.iter().filter_map(|vcpu| vcpu.alive.lock().recv().ok())
    }

    /// `None` if there is no such vCPU.
    pub(crate) fn send(&self, vcpu: usize, command: Command) -> Option<PendingAnswer<'_>> {
        let (VcpuHandle { thread, requests, .. }, (reply, answer)) =
            (self.running.get(vcpu)?, mpsc::channel());
        // These are for a paused thread, which waits on its channel.
        let needs_kick = !matches!(command, Command::Resume | Command::Save | Command::Restore(..));
        // A thread that has ended drops `reply`, which ends the wait for the answer.
        let _ = requests.send((command, reply));
        if needs_kick {
            kick::kick(thread);
        }
        Some(PendingAnswer { thread, answer })
    }

    /// The vCPUs whose threads have been joined, as those have left them.
    pub(crate) fn ended(&self) -> &[Option<VcpuFd>] {
        &self.ended
    }

    /// Call once the boot is over.
    pub(crate) fn join(&mut self) {
        // Closing its channel wakes a thread that is paused, and a kick one that is in the kernel.
        let threads =
            Vec::from_iter(self.running.drain(..).map(|vcpu| (vcpu.thread, vcpu.alive, vcpu.fd)));
        threads.iter().for_each(|(thread, ..)| kick::kick(thread));
        for (thread, alive, fd) in threads {
            let alive = alive.into_inner();
            while alive.recv_timeout(kick::AGAIN_AFTER) != Err(RecvTimeoutError::Disconnected) {
                kick::kick(&thread);
            }
            // The thread reports its own failures as the boot's outcome.
            let _ = thread.join();
            self.ended.push(Arc::into_inner(fd).map(Mutex::into_inner));
        }
    }
}

impl PendingAnswer<'_> {
    /// `None` if the thread has ended, or `deadline` passes.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Option<Answer> {
        loop {
            match self.answer.recv_timeout(kick::AGAIN_AFTER) {
                Err(RecvTimeoutError::Timeout) if deadline.is_none_or(|at| Instant::now() < at) => {
                    kick::kick(self.thread);
                }
                answer => return answer.ok(),
            }
        }
    }
}

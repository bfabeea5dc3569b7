//! Gets a vCPU thread out of the kernel, with the one POSIX signal that Tandem uses.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_bindings::kvm_run;
use kvm_ioctls::{KvmRunWrapper, VcpuFd};
use nix::libc;
use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use tandem_devices::host::Result;
use tandem_os::Context;
use tandem_sandbox::SignalTimer;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler, unblock_signal};

/// A kick misses a thread that is about to enter the kernel, so it is repeated after this time.
pub(super) const AGAIN_AFTER: Duration = Duration::from_millis(2);

fn number() -> c_int {
    SIGRTMIN() + 7
}

/// Makes the signal interrupt system calls and do nothing else. A handler of the program's own
/// does that as well, and stays.
pub(super) fn install_handler() -> Result {
    extern "C" fn nothing(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}

    let mut current = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action the call only fills `current`, and zeroes are a valid action.
    let current = unsafe {
        libc::sigaction(number(), std::ptr::null(), current.as_mut_ptr());
        current.assume_init().sa_sigaction
    };
    if matches!(current, libc::SIG_DFL | libc::SIG_IGN) {
        register_signal_handler(number(), nothing).context("install a signal handler")?;
    }
    Ok(())
}

/// A thread inherits its creator's mask, which may block the signal.
pub(super) fn allow_on_this_thread() -> Result {
    unblock_signal(number())
        .map_err(|e| io::Error::other(e.to_string()))
        .context("unblock a signal")
}

/// Interrupts KVM_RUN, and also a write to an eventfd that a hostile peer has made blocking.
pub(super) fn kick(thread: &JoinHandle<()>) {
    // This fails only for a thread that has ended.
    let _ = thread.kill(number());
}

/// As [`kick`], for a thread of this process that has not ended.
pub(super) fn kick_by_id(thread: Pid) {
    // SAFETY: sending a signal touches no memory, and this one's handler does nothing.
    unsafe { libc::syscall(libc::SYS_tgkill, Pid::this().as_raw(), thread.as_raw(), number()) };
}

/// A kick for one vCPU that cannot miss: `immediate_exit` stops a thread that is about to enter.
#[derive(Default)]
pub(super) struct Waker(Mutex<Option<(Pid, KvmRunWrapper)>>);

/// The thread can be woken until this is dropped.
pub(super) struct Wakeable<'a>(&'a Waker);

impl Waker {
    /// Call on the thread of `vcpu`. That must call [`clear_wake`] when KVM_RUN is interrupted.
    pub(super) fn aim_at_this_thread(&self, vcpu: &VcpuFd) -> Result<Wakeable<'_>> {
        let run = KvmRunWrapper::mmap_from_fd(vcpu, size_of::<kvm_run>());
        *self.0.lock() = Some((gettid(), run.context("map a vCPU's page")?));
        Ok(Wakeable(self))
    }

    /// The vCPU's own thread needs no waking: it looks for work before it enters the guest.
    pub(super) fn wake(&self) {
        if let Some((thread, run)) = self.0.lock().as_mut().filter(|it| it.0 != gettid()) {
            run.as_mut_ref().immediate_exit = 1;
            kick_by_id(*thread);
        }
    }
}

impl Drop for Wakeable<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

/// Whatever the thread was woken for, it sees after this call.
pub(super) fn clear_wake(vcpu: &mut VcpuFd) {
    vcpu.set_kvm_immediate_exit(0);
    fence(Ordering::SeqCst);
}

/// Kicks this thread once in each `period`, until the timer is dropped.
pub(super) fn repeat(period: Duration) -> Result<SignalTimer> {
    let action = "start a timer";
    let timer = SignalTimer::new(number(), Some(gettid().as_raw())).context(action)?;
    timer.set(period, period).context(action)?;
    Ok(timer)
}

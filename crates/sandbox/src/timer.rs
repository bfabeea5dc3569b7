//! A POSIX timer that sends a signal. nix's timers cannot name a real-time signal.

use std::ffi::c_int;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::time::TimeSpec;

/// A timer on the monotonic clock. Dropping it deletes it.
pub struct SignalTimer {
    /// The C library's `timer_t`, as a number so that threads can share it.
    id: usize,
}

impl SignalTimer {
    /// A timer that is not set. It sends `signal` to `thread`, or else to the process.
    pub fn new(signal: c_int, thread: Option<libc::pid_t>) -> nix::Result<Self> {
        // SAFETY: zeroes are a valid sigevent.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        if let Some(thread) = thread {
            (event.sigev_notify, event.sigev_notify_thread_id) = (libc::SIGEV_THREAD_ID, thread);
        }
        let mut id = std::ptr::null_mut();
        // SAFETY: both pointers are to live values of the right types.
        Errno::result(unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id) })?;
        Ok(Self { id: id as usize })
    }

    /// Fires after `first`, and then every `period` unless that is zero. A signal handler may call it.
    pub fn set(&self, first: Duration, period: Duration) -> nix::Result<()> {
        let [it_value, it_interval] = [first, period].map(|it| *TimeSpec::from(it).as_ref());
        let times = libc::itimerspec { it_interval, it_value };
        // SAFETY: the timer exists, and the old times are not asked for.
        let result = unsafe { libc::timer_settime(self.id as _, 0, &times, std::ptr::null_mut()) };
        Errno::result(result).map(drop)
    }
}

impl Drop for SignalTimer {
    fn drop(&mut self) {
        // SAFETY: the timer exists until now.
        unsafe { libc::timer_delete(self.id as _) };
    }
}

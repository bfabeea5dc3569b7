//! The SIGSYS handler: it makes a forbidden call fail with EPERM, records it, and signals an
//! eventfd. It can also end a process that does not end by itself after that.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::libc;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use syscalls::Sysno;

use crate::timer::SignalTimer;

const NONE: u64 = u64::MAX;
/// The `si_code` of a SIGSYS that comes from a seccomp filter.
const SYS_SECCOMP: c_int = 1;

/// Records a sandbox's first violation.
pub(crate) struct Alarm {
    /// The system call's number in the high 32 bits and its second argument in the low 32, or
    /// `NONE`.
    first: AtomicU64,
    eventfd: EventFd,
    last_resort: OnceLock<LastResort>,
}

/// A timer that the first violation starts. It sends SIGSYS, the one signal that no thread blocks.
struct LastResort {
    timer: SignalTimer,
    grace: Duration,
    prefix: &'static str,
    status: u8,
}

impl LastResort {
    /// This runs in a signal handler, so it neither allocates nor takes a lock.
    fn exit(&self, call: Call) -> ! {
        let mut line = io::Cursor::new([0; 200]);
        let _ =
            writeln!(line, "{}{STOPPED} {call}, and the run did not end by itself", self.prefix);
        let length = usize::try_from(line.position()).unwrap_or_default();
        let mut errors =
            libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
        // SAFETY: the pointers are to live values of these lengths.
        unsafe {
            // Nobody may be reading standard error.
            if libc::poll(&mut errors, 1, 1000) == 1 {
                libc::write(errors.fd, line.get_ref().as_ptr().cast(), length);
            }
            libc::_exit(self.status.into())
        }
    }
}

pub(crate) const STOPPED: &str = "the sandbox stopped the system call";

/// A forbidden call, as [`Alarm::first`] holds it.
pub(crate) struct Call(u64);

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (number, argument) = (self.0 >> 32, self.0 & 0xffff_ffff);
        match usize::try_from(number).ok().and_then(Sysno::new) {
            Some(Sysno::ioctl) => write!(f, "ioctl {argument:#x}"),
            Some(call) => f.write_str(call.name()),
            None => write!(f, "{number}"),
        }
    }
}

/// The alarm for threads that have none of their own.
static OF_PROCESS: OnceLock<&Alarm> = OnceLock::new();

// This has no destructor, so a signal handler may read it.
thread_local!(static WATCHED: Cell<*const Alarm> = const { Cell::new(std::ptr::null()) });

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { first: NONE.into(), eventfd, last_resort: OnceLock::new() })
    }

    pub(crate) fn exit_after(
        &self,
        grace: Duration,
        prefix: &'static str,
        status: u8,
    ) -> io::Result<()> {
        let timer = SignalTimer::new(libc::SIGSYS, None)?;
        self.last_resort.get_or_init(|| LastResort { timer, grace, prefix, status });
        Ok(())
    }

    /// Runs `work`, and reports the forbidden calls of this thread to this alarm meanwhile.
    pub(crate) fn watch(&self, work: impl FnOnce()) {
        struct Forget;
        impl Drop for Forget {
            fn drop(&mut self) {
                WATCHED.set(std::ptr::null());
            }
        }
        let _forget = Forget;
        WATCHED.set(self);
        work();
    }

    /// From now on, reports to this alarm the forbidden calls of all threads that no other watches.
    pub(crate) fn watch_process(&'static self) {
        OF_PROCESS.get_or_init(|| self);
    }

    pub(crate) fn first_call(&self) -> Option<Call> {
        let first = self.first.load(Ordering::Acquire);
        (first != NONE).then_some(Call(first))
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

extern "C" fn on_forbidden_call(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler with SA_SIGINFO, and nothing else uses them meanwhile.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    let of_process = OF_PROCESS.get().copied();
    if info.si_code == libc::SI_TIMER
        && let Some(alarm) = of_process
        && let (Some(last_resort), Some(call)) = (alarm.last_resort.get(), alarm.first_call())
    {
        last_resort.exit(call);
    }
    if info.si_code != SYS_SECCOMP {
        return;
    }
    let registers = &mut context.uc_mcontext.gregs;
    let [number, argument] = [libc::REG_RAX, libc::REG_RSI].map(|it| it.cast_unsigned() as usize);
    let call = (registers[number].cast_unsigned() & 0x7fff_ffff) << 32
        | registers[argument].cast_unsigned() & 0xffff_ffff;
    registers[number] = (-libc::EPERM).into();
    // SAFETY: the pointer is set only while `watch` borrows the alarm.
    let own = unsafe { WATCHED.get().as_ref() };
    if let Some(alarm) = own.or(of_process)
        && alarm.first.compare_exchange(NONE, call, Ordering::AcqRel, Ordering::Acquire).is_ok()
    {
        let _ = alarm.eventfd.write(1);
        if let Some(last_resort) = alarm.last_resort.get() {
            let _ = last_resort.timer.set(last_resort.grace, Duration::ZERO);
        }
    }
}

/// Installs the SIGSYS handler once. Fails if the program already has one of its own.
pub(crate) fn install_handler() -> io::Result<()> {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    let install = || {
        let ours = SigAction::new(
            SigHandler::SigAction(on_forbidden_call),
            SaFlags::SA_RESTART,
            SigSet::empty(),
        );
        // SAFETY: the handler uses only atomics and calls that are safe in a handler.
        let Ok(old) = (unsafe { sigaction(Signal::SIGSYS, &ours) }) else { return false };
        let was_free = matches!(old.handler(), SigHandler::SigDfl | SigHandler::SigIgn);
        if !was_free {
            // SAFETY: this restores the handler that was installed before.
            let _ = unsafe { sigaction(Signal::SIGSYS, &old) };
        }
        was_free
    };
    if *INSTALLED.get_or_init(install) {
        Ok(())
    } else {
        Err(io::Error::other("the program handles SIGSYS itself"))
    }
}

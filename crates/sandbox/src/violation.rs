//! The SIGSYS handler: it makes a forbidden call fail with EPERM, records it, and signals an
//! eventfd.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::libc;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use syscalls::Sysno;

const NONE: u64 = u64::MAX;
/// The `si_code` of a SIGSYS that comes from a seccomp filter.
const SYS_SECCOMP: c_int = 1;

/// Records a sandbox's first violation.
pub(crate) struct Alarm {
    /// The system call's number in the high 32 bits and its second argument in the low 32, or
    /// `NONE`.
    first: AtomicU64,
    eventfd: EventFd,
}

// This has no destructor, so a signal handler may read it.
thread_local!(static WATCHED: Cell<*const Alarm> = const { Cell::new(std::ptr::null()) });

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { first: NONE.into(), eventfd })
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

    /// The name of the first forbidden call.
    pub(crate) fn first_call(&self) -> Option<String> {
        let first = self.first.load(Ordering::Acquire);
        if first == NONE {
            return None;
        }
        let (number, argument) = (first >> 32, first & 0xffff_ffff);
        Some(match usize::try_from(number).ok().and_then(Sysno::new) {
            Some(Sysno::ioctl) => format!("ioctl {argument:#x}"),
            Some(call) => call.name().into(),
            None => number.to_string(),
        })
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
    if let Some(alarm) = own.or(crate::OF_PROCESS.get().map(|it| &it.alarm))
        && alarm.first.compare_exchange(NONE, call, Ordering::AcqRel, Ordering::Acquire).is_ok()
    {
        let _ = alarm.eventfd.write(1);
    }
}

/// Installs the SIGSYS handler once. Fails if the program already has one of its own.
pub(crate) fn install_handler() -> io::Result<()> {
    static INSTALLED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    let install = || {
        let ours = SigAction::new(
            SigHandler::SigAction(on_forbidden_call),
            SaFlags::SA_RESTART,
            SigSet::empty(),
        );
        // SAFETY: the handler uses only atomics and `write`.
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

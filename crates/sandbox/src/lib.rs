//! Confines a thread to the system calls and the files that its role needs.
//!
//! A [`Sandbox`] is in force on a thread, and passes from there to each thread that [`spawn`]
//! starts. This crate is internal to `tandem-vmm` and has no stable interface.

// A module imports only from those that are listed after it. tests/layers.rs checks that.
mod filter;

mod calls;
mod files;
mod ioctls;
mod violation;

mod grant;
mod role;
mod timer;

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

pub use files::kernel_has_landlock;
pub use grant::{Access, Grant};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
pub use role::Role;
pub use timer::SignalTimer;

/// Why a sandbox ends a run.
#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// The host refused a step in setting the sandbox up.
    #[error("cannot set up the sandbox: {0}")]
    SetUp(#[from] io::Error),
    /// A thread tried this call. It was not carried out.
    #[error("{stopped} {0}", stopped = violation::STOPPED)]
    Violation(String),
}

/// The files that a group of threads may reach, and the first forbidden call among them.
pub struct Sandbox {
    files: files::Opened,
    uses: calls::Uses,
    alarm: violation::Alarm,
}

static OF_PROCESS: OnceLock<Arc<Sandbox>> = OnceLock::new();

thread_local!(static OF_THREAD: RefCell<Option<Arc<Sandbox>>> = const { RefCell::new(None) });

impl Sandbox {
    /// Prepares a sandbox without confining any thread. A path that does not exist is left out.
    pub fn new(grants: &[Grant]) -> Result<Arc<Self>, SandboxError> {
        violation::install_handler()?;
        let (files, uses) = (files::Opened::new(grants)?, calls::Uses::of(grants));
        Ok(Arc::new(Self { files, uses, alarm: violation::Alarm::new()? }))
    }

    /// The sandbox that [`spawn`] would apply to a thread started from this one.
    pub fn current() -> Option<Arc<Self>> {
        OF_THREAD.with_borrow(Clone::clone).or_else(|| OF_PROCESS.get().cloned())
    }

    /// Runs `work`, and confines the threads that it starts with [`spawn`]. The calling thread is
    /// not confined.
    pub fn around<T>(self: Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Sandbox>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                OF_THREAD.set(self.0.take());
            }
        }
        let _restore = Restore(OF_THREAD.replace(Some(self)));
        work()
    }

    /// Confines this thread and all that it will start, for good. Call it on a process's only thread.
    pub fn enter(self: Arc<Self>) -> Result<(), SandboxError> {
        OF_PROCESS
            .set(self.clone())
            .map_err(|_| io::Error::other("this process has one already"))?;
        if let Some(sandbox) = OF_PROCESS.get() {
            sandbox.alarm.watch_process();
        }
        SigSet::from(Signal::SIGSYS).thread_unblock().map_err(io::Error::from)?;
        Ok(self.confine(Role::Process)?)
    }

    /// Fails if any thread has tried a forbidden call, and names the first.
    pub fn check(&self) -> Result<(), SandboxError> {
        self.alarm
            .first_call()
            .map_or(Ok(()), |call| Err(SandboxError::Violation(call.to_string())))
    }

    /// Makes the process exit with `status` if it still runs `grace` after a violation, and name the
    /// call after `prefix` on standard error. The call that failed may be one without which the run
    /// cannot end. Call it right after [`Self::enter`].
    pub fn exit_after_violation(
        &self,
        grace: Duration,
        prefix: &'static str,
        status: u8,
    ) -> Result<(), SandboxError> {
        Ok(self.alarm.exit_after(grace, prefix, status)?)
    }

    fn confine(&self, role: Role) -> io::Result<()> {
        self.files.restrict(role)?;
        filter::apply(role, self.uses)
    }
}

/// The descriptor becomes readable at the first violation, and stays so.
impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

/// Starts a thread. Under a sandbox, the thread is confined to `role` before this returns; if that
/// fails, `work` never runs.
pub fn spawn(
    name: &str,
    role: Role,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(name.into());
    let Some(sandbox) = Sandbox::current() else { return builder.spawn(work) };
    // In a confined process, the thread inherits these rules. A second copy would only slow it
    // down.
    if role == Role::Process && OF_PROCESS.get().is_some_and(|it| Arc::ptr_eq(it, &sandbox)) {
        return builder.spawn(work);
    }
    let (report, result) = mpsc::sync_channel(1);
    let thread = builder.spawn(move || {
        // Block signals on this thread, because the program's own handlers could make forbidden
        // calls.
        let mut blocked = SigSet::all();
        for signal in [Signal::SIGSYS, Signal::SIGSEGV, Signal::SIGBUS] {
            blocked.remove(signal);
        }
        let masked = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK).map_err(io::Error::from);
        let confined = masked.and_then(|_| sandbox.confine(role));
        let may_work = confined.is_ok();
        if report.send(confined).is_ok() && may_work {
            sandbox.alarm.watch(|| sandbox.clone().around(work));
        }
    })?;
    match result.recv().map_err(io::Error::other)? {
        Ok(()) => Ok(thread),
        // Join, so that whatever `work` captured is dropped before the caller sees the error.
        Err(error) => {
            let _ = thread.join();
            Err(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::libc;

    use super::*;

    fn on_thread<T: Send + 'static>(
        sandbox: &Arc<Sandbox>,
        role: Role,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, result) = mpsc::channel();
        let thread =
            sandbox.clone().around(|| spawn("test", role, move || _ = sender.send(work())));
        thread.unwrap().join().unwrap();
        result.recv().unwrap()
    }

    #[test]
    fn a_forbidden_call_or_argument_fails_and_is_named_and_the_caller_stays_free() {
        let everywhere = [
            (libc::SYS_execve, [0, 0, 0], "execve"),
            (libc::SYS_ptrace, [0, 0, 0], "ptrace"),
            (libc::SYS_socket, [libc::AF_INET, libc::SOCK_STREAM, 0], "socket"),
            (libc::SYS_socket, [libc::AF_UNIX, libc::SOCK_DGRAM, -1], "socket"),
            (libc::SYS_ioctl, [-1, 0x5412, 0], "ioctl 0x5412"),
            (libc::SYS_mprotect, [0, 0, libc::PROT_EXEC], "mprotect"),
            (libc::SYS_clone, [libc::CLONE_SIGHAND, 0, 0], "clone"),
            (libc::SYS_tgkill, [-1, -1, 0], "tgkill"),
            (9999, [0, 0, 0], "9999"),
        ];
        let roles =
            [Role::Process, Role::Events, Role::Vcpu, Role::Socket, Role::Share, Role::Plain];
        for (role, (number, [a, b, c], name)) in
            roles.into_iter().flat_map(|it| everywhere.map(|call| (it, call)))
        {
            let sandbox = Sandbox::new(&[Grant("server".into(), Access::Connect)]).unwrap();
            // SAFETY: with these arguments, each call would fail or do no harm.
            let result =
                on_thread(&sandbox, role, move || unsafe { libc::syscall(number, a, b, c) });
            let violation = sandbox.check().unwrap_err().to_string();
            assert!(result == -1 && violation.ends_with(name), "{role:?}, {name}: {violation}");
        }
        assert!(std::process::Command::new("true").status().unwrap().success());
    }

    #[test]
    fn musls_isatty_passes_but_its_tkill_only_in_a_musl_build() {
        let passes = |number, [a, b]: [libc::c_long; 2]| {
            let sandbox = Sandbox::new(&[]).unwrap();
            // SAFETY: there is no such descriptor or thread, so the call fails.
            on_thread(&sandbox, Role::Process, move || unsafe { libc::syscall(number, a, b, 0) });
            sandbox.check().is_ok()
        };
        assert!(passes(libc::SYS_ioctl, [-1, libc::TIOCGWINSZ.try_into().unwrap()]));
        assert_eq!(passes(libc::SYS_tkill, [-1, 0]), cfg!(target_env = "musl"));
    }

    #[test]
    fn a_unix_socket_is_forbidden_unless_one_is_named() {
        for grants in [&[][..], &[Grant("server".into(), Access::Connect)]] {
            let sandbox = Sandbox::new(grants).unwrap();
            let connect =
                || std::os::unix::net::UnixStream::connect("/nowhere/server").unwrap_err();
            let error = on_thread(&sandbox, Role::Process, connect).raw_os_error();
            let expected = if grants.is_empty() { libc::EPERM } else { libc::ENOENT };
            assert_eq!((error, sandbox.check().is_err()), (Some(expected), grants.is_empty()));
        }
    }

    #[test]
    fn each_role_reaches_only_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str| {
            std::fs::create_dir(folder.path().join(name)).unwrap();
            std::fs::write(folder.path().join(name).join("file"), "").unwrap();
            folder.path().join(name).join("file")
        };
        let files = ["read-only", "writable", "sockets", "other"].map(file);
        let sandbox = Sandbox::new(&[
            Grant(folder.path().join("read-only"), Access::ReadShare),
            Grant(folder.path().join("writable"), Access::WriteShare),
            Grant(folder.path().join("sockets/link"), Access::Socket),
        ])
        .unwrap();
        let has_landlock = kernel_has_landlock();
        for (role, expected) in [
            (Role::Process, "r- rw -w --"),
            (Role::Share, "r- rw -- --"),
            (Role::Socket, "-- -- -w --"),
            (Role::Events, "-- -- -- --"),
            (Role::Vcpu, "-- -- -- --"),
        ] {
            let files = files.clone();
            let rights = on_thread(&sandbox, role, move || {
                let may = |file, write: bool| {
                    std::fs::File::options().read(!write).write(write).open(file).is_ok()
                };
                let letter = |file, write: bool| {
                    if may(file, write) { ["r", "w"][usize::from(write)] } else { "-" }
                };
                files
                    .each_ref()
                    .map(|file| [letter(file, false), letter(file, true)].concat())
                    .join(" ")
            });
            assert_eq!(
                rights,
                if has_landlock || matches!(role, Role::Events | Role::Vcpu) {
                    expected
                } else {
                    "rw rw rw rw"
                }
            );
        }
        sandbox.check().unwrap();
    }
}

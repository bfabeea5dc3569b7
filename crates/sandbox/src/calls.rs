//! The system calls that each role may make. A thread also inherits the filter of the thread that
//! started it.

use syscalls::Sysno::{self, *};

use crate::grant::{Access, Grant};
use crate::role::Role;

/// The parts of Tandem whose calls are allowed only if they are in use.
#[derive(Clone, Copy)]
pub(crate) struct Uses {
    /// UNIX sockets of any kind, including socket pairs.
    connections: bool,
    /// UNIX sockets that have a path.
    sockets: bool,
    shares: bool,
    cache: bool,
    tracing: bool,
}

impl Uses {
    pub(crate) fn of(grants: &[Grant]) -> Self {
        let has = |kinds: &[Access]| grants.iter().any(|Grant(_, kind)| kinds.contains(kind));
        Self {
            connections: has(&[Access::Socket, Access::Connect, Access::SocketPair]),
            sockets: has(&[Access::Socket, Access::Connect]),
            shares: has(&[Access::ReadShare, Access::WriteShare]),
            cache: has(&[Access::Cache]),
            tracing: has(&[Access::Tracepoints]),
        }
    }
}

/// The calls that every role may make. filter.rs restricts the arguments of some.
#[rustfmt::skip]
const ANY_THREAD: &[Sysno] = &[
    brk, madvise, mmap, mprotect, mremap, munmap,
    futex, sched_yield, sched_getaffinity, getcpu, getpid, gettid, getrandom, exit, exit_group,
    rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall, tgkill,
    clock_gettime, clock_nanosleep, gettimeofday, nanosleep, time, timer_settime,
    close, fcntl, poll, ppoll, pread64, preadv2, pwrite64, read, write, writev, lseek, flock,
    fstat, fstatfs, lstat, newfstatat, stat, statx,
];
/// musl signals a thread with `tkill`. That names no process for a filter to check, so no other
/// build may make it.
const C_LIBRARY: &[Sysno] = if cfg!(target_env = "musl") { &[tkill] } else { &[] };
/// These include `recvmsg`, because a doorbell to a new ivshmem peer reads the server's socket on
/// whichever thread rings it.
#[rustfmt::skip]
const DEVICES: &[Sysno] = &[
    ioctl, timerfd_settime, eventfd2, recvmsg, readlink, readlinkat, sched_setaffinity,
];
const VCPU: &[Sysno] = &[timer_create, timer_delete];
const EVENTS: &[Sysno] =
    &[ioctl, epoll_ctl, epoll_pwait, epoll_wait, sched_setaffinity, timerfd_settime];
/// Allowed only when page faults are timed.
const TRACING: &[Sysno] = &[perf_event_open];
#[rustfmt::skip]
const THREADS: &[Sysno] = &[
    clone, prctl, rseq, set_robust_list, seccomp,
    landlock_add_rule, landlock_create_ruleset, landlock_restrict_self,
];
const OPEN: &[Sysno] = &[open, openat];
#[rustfmt::skip]
const CONNECTIONS: &[Sysno] = &[
    geteuid, getsockopt, prlimit64, recvfrom, sendmsg, sendto, setsockopt, shutdown,
];
const NEW_CONNECTIONS: &[Sysno] = &[socketpair];
const SOCKETS: &[Sysno] = &[accept4, connect, socket, unlink];
const NEW_SOCKETS: &[Sysno] = &[bind, fchmod, listen];
#[rustfmt::skip]
const SHARE: &[Sysno] = &[
    fchmodat, fchmodat2, fchownat, fdatasync, fsync, ftruncate, getdents64, getegid, geteuid,
    linkat, mkdirat, preadv, pwritev, readlink, readlinkat, renameat, renameat2, symlinkat, unlinkat,
    utimensat,
];
const CACHE: &[Sysno] = &[rename, renameat, renameat2, unlink, utimensat];
#[rustfmt::skip]
const SET_UP: &[Sysno] = &[
    access, faccessat, faccessat2, prlimit64,
    ftruncate, getcwd, getdents64, memfd_create, mkdir, mlock,
    epoll_create1, getpgrp, rt_sigaction, rt_sigtimedwait, timerfd_create, wait4,
];

pub(crate) fn system_calls(role: Role, uses: Uses) -> Vec<Sysno> {
    let [sockets, new_sockets] = if uses.sockets { [SOCKETS, NEW_SOCKETS] } else { [&[][..]; 2] };
    let [connections, new_connections] =
        if uses.connections { [CONNECTIONS, NEW_CONNECTIONS] } else { [&[][..]; 2] };
    let share = if uses.shares { SHARE } else { &[] };
    let cache = if uses.cache { CACHE } else { &[] };
    let tracing = if uses.tracing { TRACING } else { &[] };
    let groups: &[&[Sysno]] = match role {
        Role::Process => &[
            DEVICES,
            VCPU,
            EVENTS,
            THREADS,
            OPEN,
            SET_UP,
            connections,
            new_connections,
            sockets,
            new_sockets,
            share,
            cache,
            tracing,
        ],
        Role::Events => &[EVENTS],
        Role::Vcpu => &[DEVICES, VCPU],
        Role::Socket => &[DEVICES, OPEN, connections, sockets],
        Role::Share => &[OPEN, SHARE],
        Role::Plain => &[],
    };
    [ANY_THREAD, C_LIBRARY, &groups.concat()].concat()
}

/// The calls that fail with ENOSYS and do not count as violations. The C library tries them and can
/// do without: `clone3` falls back to `clone`, whose flags a filter can inspect, and the allocator
/// uses `openat` only to look into /proc.
pub(crate) fn refused_quietly(role: Role) -> &'static [Sysno] {
    match role {
        Role::Events | Role::Vcpu | Role::Plain => &[clone3, openat],
        _ => &[clone3],
    }
}

//! The allow-lists. A thread also keeps the filter of the one that started it.

use syscalls::Sysno::{self, *};

use crate::{Access, Grant};

/// What a thread is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sets guests up and serves the standard streams: all that any other role may do, and more.
    Process,
    /// A machine's event loop, which also starts its vCPUs.
    Events,
    /// Runs a guest and its devices. It opens no file.
    Vcpu,
    /// Serves a UNIX socket.
    Socket,
    /// Serves a shared folder.
    Share,
    /// Uses descriptors that are open already.
    Plain,
}

/// The parts of Tandem whose calls are allowed only if they are in use.
#[derive(Clone, Copy)]
pub(crate) struct Uses {
    sockets: bool,
    shares: bool,
    tracing: bool,
}

impl Uses {
    pub(crate) fn of(grants: &[Grant]) -> Self {
        let has = |kinds: &[Access]| grants.iter().any(|Grant(_, kind)| kinds.contains(kind));
        Self {
            sockets: has(&[Access::Socket, Access::Connect]),
            shares: has(&[Access::ReadShare, Access::WriteShare]),
            tracing: has(&[Access::Tracepoints]),
        }
    }
}

/// Those with an argument that matters are narrowed in filter.rs.
#[rustfmt::skip]
const ANY_THREAD: &[Sysno] = &[
    brk, madvise, mmap, mprotect, mremap, munmap,
    futex, sched_yield, sched_getaffinity, getcpu, getpid, gettid, getrandom, exit, exit_group,
    rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall, tgkill,
    clock_gettime, clock_nanosleep, gettimeofday, nanosleep, time,
    close, fcntl, poll, ppoll, pread64, preadv2, pwrite64, read, write, writev, lseek, flock,
    fstat, fstatfs, lstat, newfstatat, stat, statx,
];
/// A doorbell to a new ivshmem peer reads the server's socket, on whichever thread rings it, and a
/// vector found there goes to the event loop.
const DEVICES: &[Sysno] =
    &[ioctl, epoll_ctl, eventfd2, recvmsg, readlink, readlinkat, sched_setaffinity];
const VCPU: &[Sysno] = &[timer_create, timer_delete, timer_settime];
const EVENTS: &[Sysno] = &[epoll_pwait, epoll_wait, shutdown];
/// Only where page faults are timed.
const TRACING: &[Sysno] = &[perf_event_open];
#[rustfmt::skip]
const THREADS: &[Sysno] = &[
    clone, prctl, rseq, set_robust_list, seccomp,
    landlock_add_rule, landlock_create_ruleset, landlock_restrict_self,
];
const OPEN: &[Sysno] = &[open, openat];
#[rustfmt::skip]
const SOCKETS: &[Sysno] = &[
    accept4, connect, geteuid, getsockopt, prlimit64, recvfrom, sendmsg, sendto,
    setsockopt, shutdown, socket, unlink,
];
const NEW_SOCKETS: &[Sysno] = &[bind, fchmod, listen];
#[rustfmt::skip]
const SHARE: &[Sysno] = &[
    fchmodat, fchmodat2, fchownat, fdatasync, fsync, ftruncate, getdents64, linkat, mkdirat,
    readlink, readlinkat, renameat, renameat2, unlinkat, utimensat,
];
#[rustfmt::skip]
const SET_UP: &[Sysno] = &[
    access, faccessat, faccessat2, prlimit64,
    ftruncate, getcwd, getdents64, memfd_create, mkdir, mlock,
    epoll_create1, timerfd_create, timerfd_settime,
    getpgrp, rt_sigaction, rt_sigtimedwait,
];

pub(crate) fn system_calls(role: Role, uses: Uses) -> Vec<Sysno> {
    let [sockets, new_sockets] = if uses.sockets { [SOCKETS, NEW_SOCKETS] } else { [&[][..]; 2] };
    let share = if uses.shares { SHARE } else { &[] };
    let tracing = if uses.tracing { TRACING } else { &[] };
    let groups: &[&[Sysno]] = match role {
        Role::Process => {
            &[DEVICES, VCPU, EVENTS, THREADS, OPEN, SET_UP, sockets, new_sockets, share, tracing]
        }
        Role::Events => &[DEVICES, VCPU, EVENTS, THREADS, OPEN, tracing],
        Role::Vcpu => &[DEVICES, VCPU],
        Role::Socket => &[DEVICES, OPEN, sockets],
        Role::Share => &[OPEN, SHARE],
        Role::Plain => &[],
    };
    [ANY_THREAD, &groups.concat()].concat()
}

/// These fail as unknown and are no violation, since the C library tries them and can do without:
/// it falls back to `clone`, whose flags a filter can see, and its allocator looks into /proc.
pub(crate) fn refused_quietly(role: Role) -> &'static [Sysno] {
    match role {
        Role::Vcpu | Role::Plain => &[clone3, openat],
        _ => &[clone3],
    }
}

// A filter tries them in order, so the two of each round trip come first.
const KVM_RUN: &[u32] = &[0x0000_ae80];
const KVM_DEVICES: &[u32] = &[
    0x4020_aea5, // KVM_SIGNAL_MSI
    0x4020_ae46, // KVM_SET_USER_MEMORY_REGION
    0x4008_ae61, // KVM_IRQ_LINE
    0x4008_ae6a, // KVM_SET_GSI_ROUTING
    0x4020_ae76, // KVM_IRQFD
    0x4040_ae79, // KVM_IOEVENTFD
];
const KVM_VCPU: &[u32] = &[
    0x8090_ae81, // KVM_GET_REGS
    0x8138_ae83, // KVM_GET_SREGS
    0x8004_ae98, // KVM_GET_MP_STATE
    0x4004_ae99, // KVM_SET_MP_STATE
    0x0000_aead, // KVM_KVMCLOCK_CTRL
];
const KVM_SET_UP: &[u32] = &[
    0x0000_ae01, // KVM_CREATE_VM
    0x0000_ae03, // KVM_CHECK_EXTENSION
    0x0000_ae04, // KVM_GET_VCPU_MMAP_SIZE
    0xc008_ae05, // KVM_GET_SUPPORTED_CPUID
    0x0000_ae41, // KVM_CREATE_VCPU
    0x0000_ae47, // KVM_SET_TSS_ADDR
    0x0000_ae60, // KVM_CREATE_IRQCHIP
    0x4040_ae77, // KVM_CREATE_PIT2
    0x4090_ae82, // KVM_SET_REGS
    0x4138_ae84, // KVM_SET_SREGS
    0x4008_ae89, // KVM_SET_MSRS
    0x4008_ae90, // KVM_SET_CPUID2
    0x4068_aea3, // KVM_ENABLE_CAP
];
const TERMINAL: &[u32] = &[
    0x0000_5401, // TCGETS
    0x0000_5402, // TCSETS
    0x802c_542a, // TCGETS2
    0x402c_542b, // TCSETS2
    0x0000_540f, // TIOCGPGRP
];
const FIONBIO: &[u32] = &[0x5421];
const PERF_EVENT_IOC_ID: &[u32] = &[0x8008_2407];

pub(crate) fn ioctls(role: Role) -> Vec<u32> {
    match role {
        Role::Process => {
            [KVM_RUN, KVM_DEVICES, KVM_VCPU, KVM_SET_UP, PERF_EVENT_IOC_ID, FIONBIO, TERMINAL]
                .concat()
        }
        Role::Events => [KVM_RUN, KVM_DEVICES, KVM_VCPU, PERF_EVENT_IOC_ID].concat(),
        Role::Vcpu => [KVM_RUN, KVM_DEVICES, KVM_VCPU].concat(),
        Role::Socket => [KVM_DEVICES, FIONBIO].concat(),
        Role::Share | Role::Plain => Vec::new(),
    }
}

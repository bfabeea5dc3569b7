//! From a role's lists to its seccomp filter.

use std::io;

use nix::libc;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};
use syscalls::Sysno;

use crate::calls::{self, Role, Uses};

/// Not F_SETOWN, which would send signals to another process.
#[rustfmt::skip]
const FCNTLS: [i32; 9] = [
    libc::F_DUPFD_CLOEXEC, libc::F_GETFD, libc::F_SETFD, libc::F_GETFL, libc::F_SETFL,
    libc::F_ADD_SEALS, libc::F_GET_SEALS, libc::F_OFD_SETLK, libc::F_OFD_SETLKW,
];

pub(crate) fn apply(role: Role, uses: Uses) -> io::Result<()> {
    let program = compile(role, uses).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

fn compile(role: Role, uses: Uses) -> Result<BpfProgram, BackendError> {
    let rules = calls::system_calls(role, uses).into_iter();
    let rules = rules.map(|call| Ok((call.id().into(), allowed_arguments(call, role)?)));
    let (forbidden, allowed) = (SeccompAction::Trap, SeccompAction::Allow);
    let filter = SeccompFilter::new(
        rules.collect::<Result<_, _>>()?,
        forbidden,
        allowed,
        TargetArch::x86_64,
    )?;
    Ok([quiet_refusals(role), filter.try_into()?].concat())
}

/// One rule for each permitted value; none if any will do.
fn allowed_arguments(call: Sysno, role: Role) -> Result<Vec<SeccompRule>, BackendError> {
    let bits = |flags: i32| flags.cast_unsigned();
    let (argument, mask, values) = match call {
        Sysno::ioctl => (1, u32::MAX, calls::ioctls(role)),
        Sysno::mmap | Sysno::mprotect => (2, bits(libc::PROT_EXEC), vec![0]),
        Sysno::clone => (0, bits(libc::CLONE_THREAD), vec![bits(libc::CLONE_THREAD)]),
        Sysno::socket => (0, u32::MAX, vec![bits(libc::AF_UNIX)]),
        Sysno::tgkill => (0, u32::MAX, vec![std::process::id()]),
        Sysno::prlimit64 | Sysno::sched_setaffinity => (0, u32::MAX, vec![0]),
        Sysno::prctl => {
            (0, u32::MAX, [libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS].map(bits).into())
        }
        Sysno::fcntl => (1, u32::MAX, FCNTLS.map(bits).into()),
        _ => return Ok(Vec::new()),
    };
    let rule = |value: u32| {
        let matches = SeccompCmpOp::MaskedEq(mask.into());
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            matches,
            value.into(),
        )?])
    };
    values.into_iter().map(rule).collect()
}

/// A filter of seccompiler's has two outcomes, and a second filter would slow each thread's start.
fn quiet_refusals(role: Role) -> BpfProgram {
    const LOAD_NUMBER: u16 = 0x20;
    const SKIP_UNLESS_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let step = |code, k, jf| sock_filter { code, jt: 0, jf, k };
    let unknown = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let refuse = |call: &Sysno| {
        [
            step(SKIP_UNLESS_EQUAL, call.id().cast_unsigned(), 1),
            step(RETURN, unknown.clone().into(), 0),
        ]
    };
    std::iter::once(step(LOAD_NUMBER, 0, 0))
        .chain(calls::refused_quietly(role).iter().flat_map(refuse))
        .collect()
}

//! Compiles a role's allow-lists into a seccomp filter.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use nix::libc;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};
use syscalls::Sysno;

use crate::calls::{self, Uses};
use crate::ioctls;
use crate::role::Role;

// Classic BPF opcodes, offsets into `seccomp_data`, and AUDIT_ARCH_X86_64.
const LOAD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP: u16 = 0x05;
const RETURN: u16 = 0x06;
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
/// The low half of the second argument. The kernel uses no more of an ioctl's request number.
const REQUEST: u32 = 24;
const X86_64: u32 = 0xc000_003e;

/// The allowed `fcntl` commands. F_SETOWN is left out, because it could signal another process.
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
    let (mut plain, mut narrowed, mut requests) = (BTreeSet::new(), BTreeMap::new(), Vec::new());
    for call in calls::system_calls(role, uses) {
        match allowed_arguments(call)? {
            _ if call == Sysno::ioctl => requests = ioctls::allowed(role),
            rules if rules.is_empty() => _ = plain.insert(call),
            rules => _ = narrowed.insert(call.id().into(), rules),
        }
    }
    let (forbidden, allowed) = (SeccompAction::Trap, SeccompAction::Allow);
    let unknown = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let number = |call: &Sysno| call.id().cast_unsigned();
    let requests = return_for(REQUEST, requests.into_iter().flat_map(u32::try_from), &allowed)?;
    let program = [
        vec![
            instruction(LOAD, ARCHITECTURE, 0, 0),
            instruction(JUMP_IF_EQUAL, X86_64, 1, 0),
            instruction(RETURN, SeccompAction::KillProcess.into(), 0, 0),
            // The kernel caches the verdict for a call that is allowed with any arguments, but runs
            // the filter for each ioctl. So those come first.
            instruction(LOAD, NUMBER, 0, 0),
            instruction(JUMP_IF_EQUAL, number(&Sysno::ioctl), 0, jump_over(requests.len() + 1)?),
        ],
        requests,
        vec![instruction(RETURN, forbidden.clone().into(), 0, 0)],
        return_for(NUMBER, calls::refused_quietly(role).iter().map(number), &unknown)?,
        return_for(NUMBER, plain.iter().map(number), &allowed)?,
        SeccompFilter::new(narrowed, forbidden, allowed, TargetArch::x86_64)?.try_into()?,
    ];
    Ok(program.concat())
}

/// One rule for each permitted argument value. An empty list allows any arguments.
fn allowed_arguments(call: Sysno) -> Result<Vec<SeccompRule>, BackendError> {
    let bits = |flags: i32| flags.cast_unsigned();
    let (argument, mask, values) = match call {
        Sysno::mmap | Sysno::mprotect => (2, bits(libc::PROT_EXEC), vec![0]),
        Sysno::clone => (0, bits(libc::CLONE_THREAD), vec![bits(libc::CLONE_THREAD)]),
        // A datagram socket could send to any path without connecting.
        Sysno::socket | Sysno::socketpair => {
            let family = condition(0, u32::MAX, bits(libc::AF_UNIX))?;
            let kind = condition(1, SOCKET_TYPE_MASK, bits(libc::SOCK_STREAM))?;
            return Ok(vec![SeccompRule::new(vec![family, kind])?]);
        }
        Sysno::tgkill => (0, u32::MAX, vec![std::process::id()]),
        Sysno::prlimit64 | Sysno::sched_setaffinity => (0, u32::MAX, vec![0]),
        Sysno::prctl => {
            (0, u32::MAX, [libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS].map(bits).into())
        }
        Sysno::fcntl => (1, u32::MAX, FCNTLS.map(bits).into()),
        _ => return Ok(Vec::new()),
    };
    let rule = |value| SeccompRule::new(vec![condition(argument, mask, value)?]);
    values.into_iter().map(rule).collect()
}

/// The bits of a socket's type that are no flags.
const SOCKET_TYPE_MASK: u32 = 0xf;

fn condition(argument: u8, mask: u32, value: u32) -> Result<SeccompCondition, BackendError> {
    let matches =
        if mask == u32::MAX { SeccompCmpOp::Eq } else { SeccompCmpOp::MaskedEq(mask.into()) };
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, matches, value.into())
}

fn instruction(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

/// BPF that returns `action` if `field` has one of `values`, and else falls through. seccompiler
/// supports only two actions in a filter, and emits five instructions for each value, which the
/// kernel would have to compile at each thread's start.
fn return_for(
    field: u32,
    values: impl Iterator<Item = u32>,
    action: &SeccompAction,
) -> Result<BpfProgram, BackendError> {
    let (values, mut program) = (Vec::from_iter(values), vec![instruction(LOAD, field, 0, 0)]);
    for (index, &value) in values.iter().enumerate() {
        program.push(instruction(JUMP_IF_EQUAL, value, jump_over(values.len() - index)?, 0));
    }
    program.extend([instruction(JUMP, 1, 0, 0), instruction(RETURN, action.clone().into(), 0, 0)]);
    Ok(program)
}

fn jump_over(instructions: usize) -> Result<u8, BackendError> {
    u8::try_from(instructions).map_err(|_| BackendError::FilterTooLarge(instructions))
}

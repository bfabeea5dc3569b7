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
    let (mut plain, mut narrowed) = (BTreeSet::new(), BTreeMap::new());
    for call in calls::system_calls(role, uses) {
        match allowed_arguments(call, role)? {
            rules if rules.is_empty() => _ = plain.insert(call),
            rules => _ = narrowed.insert(call.id().into(), rules),
        }
    }
    let (forbidden, allowed) = (SeccompAction::Trap, SeccompAction::Allow);
    let rest = SeccompFilter::new(narrowed, forbidden, allowed.clone(), TargetArch::x86_64)?;
    let unknown = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let shortcuts = [
        shortcut(calls::refused_quietly(role), unknown)?,
        shortcut(&Vec::from_iter(plain), allowed)?,
    ]
    .concat();
    // The kernel caches the verdict for a call that is allowed with any arguments, but runs the
    // filter for each ioctl. So ioctls jump past the shortcuts.
    let length = u32::try_from(shortcuts.len()).unwrap_or(u32::MAX);
    let skip_shortcuts = vec![
        instruction(LOAD, NUMBER, 0, 0),
        instruction(JUMP_IF_EQUAL, Sysno::ioctl.id().cast_unsigned(), 0, 1),
        instruction(JUMP, length, 0, 0),
    ];
    Ok([skip_shortcuts, shortcuts, rest.try_into()?].concat())
}

/// One rule for each permitted argument value. An empty list allows any arguments.
fn allowed_arguments(call: Sysno, role: Role) -> Result<Vec<SeccompRule>, BackendError> {
    let bits = |flags: i32| flags.cast_unsigned();
    let (argument, mask, values) = match call {
        // The kernel uses only the low 32 bits of an ioctl's request number.
        Sysno::ioctl => {
            (1, u32::MAX, ioctls::allowed(role).into_iter().flat_map(u32::try_from).collect())
        }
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

/// BPF that returns `action` for `calls`, and falls through for any other call. seccompiler
/// supports only two actions in a filter, and emits five instructions for each call, which the
/// kernel would have to compile at each thread's start.
fn shortcut(calls: &[Sysno], action: SeccompAction) -> Result<BpfProgram, BackendError> {
    let too_many = |_| BackendError::FilterTooLarge(calls.len());
    let (count, past_the_end) = (u8::try_from(calls.len()), u8::try_from(calls.len() + 3));
    let mut program = vec![
        instruction(LOAD, ARCHITECTURE, 0, 0),
        instruction(JUMP_IF_EQUAL, X86_64, 0, past_the_end.map_err(too_many)?),
        instruction(LOAD, NUMBER, 0, 0),
    ];
    for (call, to_return) in calls.iter().zip((1..=count.map_err(too_many)?).rev()) {
        program.push(instruction(JUMP_IF_EQUAL, call.id().cast_unsigned(), to_return, 0));
    }
    program.extend([instruction(JUMP, 1, 0, 0), instruction(RETURN, action.into(), 0, 0)]);
    Ok(program)
}

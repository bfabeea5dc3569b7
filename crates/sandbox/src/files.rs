//! The files that a role may open, through Landlock where the kernel has it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use landlock::AccessFs::{self, *};
use landlock::{ABI, Access as _, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr};
use nix::libc::{self, EMFILE, ENFILE, ENOMEM, O_PATH};

use crate::grant::{Access, Grant};
use crate::role::Role;

impl Access {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read | Self::ReadShare | Self::Tracepoints => ReadFile | ReadDir,
            Self::Write | Self::WritePrivately => ReadFile | WriteFile | Truncate,
            Self::Control => ReadFile | WriteFile | IoctlDev,
            Self::Socket => MakeSock | MakeReg | WriteFile | RemoveFile,
            Self::Cache => ReadFile | ReadDir | WriteFile | Truncate | MakeReg | RemoveFile,
            Self::Connect | Self::SocketPair => BitFlags::EMPTY,
            Self::WriteShare => {
                ReadFile
                    | ReadDir
                    | WriteFile
                    | Truncate
                    | MakeReg
                    | MakeDir
                    | MakeSym
                    | RemoveFile
                    | RemoveDir
                    | Refer
            }
        }
    }

    fn is_for(self, role: Role) -> bool {
        role == Role::Process
            || match self {
                Self::Socket => role == Role::Socket,
                Self::ReadShare | Self::WriteShare => role == Role::Share,
                _ => false,
            }
    }
}

/// The granted paths, opened. They stay open, because a Landlock rule on a file in /proc lasts only
/// while the kernel caches its dentry.
pub(crate) struct Opened(Vec<(File, Access)>);

impl Opened {
    pub(crate) fn new(grants: &[Grant]) -> io::Result<Self> {
        let open = |Grant(path, access): &Grant| {
            let path = match access {
                Access::Socket => {
                    path.parent().filter(|it| *it != Path::new("")).unwrap_or(".".as_ref())
                }
                _ => path,
            };
            if let Access::Write | Access::WritePrivately = access {
                let mode = if *access == Access::Write { 0o666 } else { 0o600 };
                let _ = File::options().write(true).create_new(true).mode(mode).open(path);
            }
            match File::options().read(true).custom_flags(O_PATH).open(path) {
                // A pipe or a memfd behind /dev/fd is on no mount: it needs no rule, and can have none.
                Ok(file) => is_on_a_mount(&file).then_some(Ok((file, *access))),
                Err(error) if matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOMEM)) => {
                    Some(Err(error))
                }
                // Skip the path. The code that needs it will get the same error, and can explain it
                // better.
                Err(_) => None,
            }
        };
        let with_rights = grants.iter().filter(|Grant(_, access)| !access.rights().is_empty());
        with_rights.filter_map(open).collect::<io::Result<_>>().map(Self)
    }

    pub(crate) fn restrict(&self, role: Role) -> io::Result<()> {
        if !takes_rules(role, self.0.iter().map(|(_, access)| *access), kernel_abi) {
            return Ok(());
        }
        let restrict = || {
            let mut rules =
                Ruleset::default().handle_access(AccessFs::from_all(ABI::V5))?.create()?;
            for (file, access) in self.0.iter().filter(|(_, access)| access.is_for(role)) {
                rules = rules.add_rule(PathBeneath::new(file, access.rights()))?;
            }
            rules.restrict_self()
        };
        restrict().map(drop).map_err(io::Error::other)
    }
}

/// Whether a thread in `role` gets a Landlock rule set, on a kernel whose version of Landlock is `abi`.
fn takes_rules(
    role: Role,
    mut granted: impl Iterator<Item = Access>,
    abi: impl Fn() -> i64,
) -> bool {
    // The seccomp filter already stops these roles from opening any file.
    if matches!(role, Role::Events | Role::Vcpu | Role::Plain) {
        return false;
    }
    // The first version cannot grant `Refer`: under any rule set, each rename or link into another
    // folder fails. That includes a rule set that the thread has inherited.
    let moves_files = granted.any(|it| it.is_for(role) && it.rights().contains(Refer));
    !moves_files || abi() != 1
}

/// The kernel's version of Landlock, which is negative if it has none.
fn kernel_abi() -> i64 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory and makes nothing.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) }
}

fn is_on_a_mount(file: &File) -> bool {
    let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    name.ok()
        .is_none_or(|name| name.is_absolute() && !name.to_string_lossy().starts_with("/memfd:"))
}

/// Whether the kernel supports Landlock. Without it, only the seccomp filters are in force.
pub fn kernel_has_landlock() -> bool {
    kernel_abi() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_writable_share_on_the_first_abi_goes_without_rules() {
        let confined = |share, abi| {
            [Role::Process, Role::Share, Role::Socket]
                .map(|role| takes_rules(role, [Access::Socket, share].into_iter(), || abi))
        };
        assert_eq!(confined(Access::WriteShare, 1), [false, false, true]);
        assert_eq!(confined(Access::ReadShare, 1), [true; 3]);
        for abi in 2..=7 {
            assert_eq!(confined(Access::WriteShare, abi), [true; 3]);
        }
    }
}

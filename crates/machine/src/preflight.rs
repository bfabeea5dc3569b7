//! What can be learnt about a guest before its plan is made: whether it can run, and its files.

use std::path::PathBuf;

use tandem_sandbox::{Access, Grant};
use tandem_spec::{Error, GuestSpec};

use crate::arch::{self, Kernel};
use crate::memory::FaultClock;
use crate::share::OpenShare;
use crate::virtualization::Virtualization;
use crate::{kvm, tuning};

/// Why a guest takes no command.
pub const NO_AGENT: &str =
    "this guest cannot run commands: it is not Linux, or its agent is turned off";

/// Loads the kernel as a boot would, but needs no KVM and runs nothing.
pub fn try_load(spec: &GuestSpec) -> Result<(), Error> {
    Kernel::open(spec)?.load().map(drop)
}

/// Checks the shares, the firmware and the headers of a kernel that is named, as making a plan would. It needs no KVM.
pub fn check_files(spec: &GuestSpec) -> Result<(), Error> {
    OpenShare::all(spec)?;
    match spec.kernel {
        Some(_) => open_kernel(spec).map(drop),
        None => arch::firmware_archive(spec).map(drop),
    }
}

/// Whether the guest boots Linux. It reads the kernel's headers.
pub fn is_linux(spec: &GuestSpec) -> bool {
    spec.kernel.is_none() || Kernel::open(spec).is_ok_and(|it| it.is_linux)
}

/// Why this host cannot run the guest, in a few words, if the reason is its KVM.
pub fn missing_kvm(spec: &GuestSpec) -> Option<String> {
    match kvm::open() {
        Err(error) => Some(error.to_string()),
        Ok(_) if arch::virtualization() == Virtualization::Software && is_linux(spec) => {
            Some("this host's KVM cannot run Linux".into())
        }
        Ok(_) => None,
    }
}

/// Opens the kernel, and refuses the options that it cannot serve.
pub(crate) fn open_kernel(spec: &GuestSpec) -> Result<Kernel, Error> {
    let kernel = Kernel::open(spec)?;
    if spec.exec.is_some() && !kernel.has_agent {
        return Err(Error::config(NO_AGENT));
    }
    if spec.rootfs.is_some() && !kernel.is_linux {
        return Err(Error::config(
            "only Linux can have a root file system, and this kernel is not Linux",
        ));
    }
    Ok(kernel)
}

/// The kernel, the initrd or the Multiboot modules, and the firmware of remote processors.
pub fn input_files(spec: &GuestSpec) -> impl Iterator<Item = PathBuf> {
    let firmware = spec.remoteproc.iter().map(|remote| remote.firmware.clone());
    arch::module_files(spec).chain(spec.kernel.clone()).chain(firmware)
}

/// The files that a guest needs in a sandbox, apart from the sockets of its links.
pub fn grants(spec: &GuestSpec) -> Vec<Grant> {
    let named = |path: &str, access| Grant(path.into(), access);
    let mut grants = vec![named("/dev/kvm", Access::Control), named("/proc/self", Access::Read)];
    grants.extend(arch::PAGING_SETTINGS.map(|path| named(path, Access::Read)));
    let inputs = input_files(spec).filter(|path| !path.is_dir());
    grants.extend(inputs.map(|path| Grant(path, Access::Read)));
    grants.extend(tuning::host_files(&spec.tuning).iter().map(|path| named(path, Access::Read)));
    let memories = spec.sockets.ivshmem_plain.iter();
    grants.extend(memories.map(|it| Grant(it.file.clone(), Access::WritePrivately)));
    grants.extend(FaultClock::grants());
    grants.extend(spec.rootfs.clone().map(|folder| Grant(folder, Access::ReadShare)));
    grants.extend(spec.share.iter().map(|share| {
        let access = if share.read_only { Access::ReadShare } else { Access::WriteShare };
        Grant(share.folder.clone(), access)
    }));
    grants
}

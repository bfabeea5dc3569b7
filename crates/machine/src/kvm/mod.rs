//! KVM behind the traits that devices use, and the threads that run the vCPUs.

pub(crate) mod gate;
pub(crate) mod hooks;
mod irqfd;
mod kick;
mod pacer;
pub(crate) mod physical;
pub(crate) mod saved_ram;
mod slots;
pub(crate) mod support;
pub(crate) mod vcpu;
pub(crate) mod vm;

use std::io;

use kvm_ioctls::Kvm;
use nix::errno::Errno;
use tandem_spec::{Error, ErrorKind};

/// Opens /dev/kvm, whatever it can do.
pub(crate) fn open_device() -> Result<Kvm, Error> {
    Kvm::new().map_err(|error| {
        let errno = Errno::from_raw(error.errno());
        let advice = match errno {
            Errno::EACCES | Errno::EPERM => "; add yourself to the group \"kvm\"",
            Errno::ENOENT | Errno::ENODEV | Errno::ENXIO => {
                "; load kvm_intel or kvm_amd, or pass /dev/kvm into the container"
            }
            _ => "",
        };
        let why = errno.desc().to_lowercase();
        Error::new(ErrorKind::Kvm, format!("cannot open /dev/kvm: {why}{advice}"))
            .with_cause(io::Error::from(errno))
    })
}

/// Opens /dev/kvm, if it has all that Tandem needs.
pub(crate) fn open() -> Result<Kvm, Error> {
    let kvm = open_device()?;
    match support::probe(&kvm).into_iter().find(|it| it.required && !it.present) {
        Some(lacking) => Err(Error::new(
            ErrorKind::Kvm,
            format!("this host lacks {}; {}", lacking.name, lacking.remedy),
        )),
        None => Ok(kvm),
    }
}

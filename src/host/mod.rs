mod settings;

use std::fmt;

pub use settings::Setting;
use tandem_machine as machine;

use crate::Error;

/// How this host's KVM runs guest code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Virtualization {
    /// On VT-x or AMD-V. Every guest runs.
    Hardware,
    /// On QEMU's emulation of AMD-V, as under `scripts/with-kvm`. Every guest runs, slowly.
    Emulated,
    /// By interpreting the guest's kernel mode. Small freestanding guests run; Linux does not.
    Software,
}

impl fmt::Display for Virtualization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hardware => "hardware KVM",
            Self::Emulated => "emulated host",
            Self::Software => "software KVM",
        })
    }
}

/// Something that Tandem uses of the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capability {
    /// What it is called.
    pub name: &'static str,
    /// Whether this host has it.
    pub present: bool,
    /// Whether no guest starts without it.
    pub required: bool,
    /// What to do where it is missing.
    pub remedy: &'static str,
}

/// What this host can run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// The kind of KVM.
    pub virtualization: Virtualization,
    /// All that Tandem looks for, present or not.
    pub capabilities: Vec<Capability>,
    /// What bears on latency and on memory.
    pub settings: Vec<Setting>,
}

impl Host {
    /// Tries KVM out. Fails, saying what to do, where there is none that works.
    pub fn probe() -> Result<Self, Error> {
        let virtualization = match machine::Virtualization::probe().map_err(Error::from_machine)? {
            machine::Virtualization::Hardware => Virtualization::Hardware,
            machine::Virtualization::Emulated => Virtualization::Emulated,
            machine::Virtualization::Software => Virtualization::Software,
        };
        let capabilities = machine::capabilities().map_err(Error::from_machine)?.into_iter();
        let public = |machine::Capability { name, present, required, remedy }| Capability {
            name,
            present,
            required,
            remedy,
        };
        let settings = settings::all(&machine::HostFacts::probe().map_err(Error::from_machine)?);
        Ok(Self { virtualization, capabilities: capabilities.map(public).collect(), settings })
    }
}

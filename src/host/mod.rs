//! What this host can run.

mod settings;

pub use settings::Setting;
use tandem_machine as machine;
pub use tandem_machine::{Capability, Virtualization};
use tandem_spec::Error;

/// What this host can run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// The kind of KVM.
    pub virtualization: Virtualization,
    /// Each KVM capability that Tandem checks for, and whether this host has it.
    pub capabilities: Vec<Capability>,
    /// The host's settings that affect latency and memory use.
    pub settings: Vec<Setting>,
}

impl Host {
    /// Checks that KVM works, and reads the host's settings. Without a working KVM, the error says
    /// what to do.
    pub fn probe() -> Result<Self, Error> {
        let (virtualization, capabilities) = (machine::virtualization()?, machine::capabilities()?);
        let settings = settings::all(&machine::HostFacts::probe()?);
        Ok(Self { virtualization, capabilities, settings })
    }
}

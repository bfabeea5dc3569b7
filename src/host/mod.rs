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
    /// All that Tandem looks for, present or not.
    pub capabilities: Vec<Capability>,
    /// What bears on latency and on memory.
    pub settings: Vec<Setting>,
}

impl Host {
    /// Tries KVM out. Fails, saying what to do, where there is none that works.
    pub fn probe() -> Result<Self, Error> {
        let (virtualization, capabilities) = (machine::virtualization()?, machine::capabilities()?);
        let settings = settings::all(&machine::HostFacts::probe()?);
        Ok(Self { virtualization, capabilities, settings })
    }
}

//! Confining a whole process.

use std::path::PathBuf;

use tandem_sandbox::{Access, Grant, Sandbox};
use tandem_spec::Error;

use crate::confinement::Confinement;
use crate::guest::Builder;
use crate::ivshmem::BrokerBuilder;

/// Confines a whole process that does nothing but run guests, as the command line does. In any
/// other program, use [`Builder::sandbox`], which leaves your own threads alone.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ProcessSandbox(Vec<Grant>);

impl ProcessSandbox {
    /// Allows the files that `guest` needs.
    pub fn guest(mut self, guest: &Builder) -> Self {
        self.0.extend(guest.grants());
        self
    }

    /// Allows the files that `system` needs.
    #[cfg(feature = "system")]
    #[doc(hidden)]
    pub fn system(mut self, system: &crate::system::PreparedSystem) -> Self {
        self.0.extend(system.grants());
        self
    }

    /// Allows the files that `broker` needs.
    pub fn broker(mut self, broker: &BrokerBuilder) -> Self {
        self.0.extend(broker.grants());
        self
    }

    /// Allows a UNIX socket at `path`.
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.push(Grant(path.into(), Access::Socket));
        self
    }

    /// Allows a file to be written. It is made, empty, if it is not there.
    pub fn output(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.push(Grant(path.into(), Access::Write));
        self
    }

    /// There is no way back. Call it while the process has one thread.
    pub fn enter(self) -> Result<Confinement, Error> {
        let sandbox = Sandbox::new(&self.0)?;
        sandbox.clone().enter()?;
        Ok(Confinement(sandbox))
    }
}

use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use tandem_sandbox::{Access, Grant};

use crate::{BrokerBuilder, Builder, Error, ErrorKind};

/// Confines a whole process that does nothing but run guests, as the command line does. In any
/// other program, use [`Builder::sandbox`], which leaves your own threads alone.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ProcessSandbox(Vec<Grant>);

impl ProcessSandbox {
    /// Allows the files that `guest` needs.
    pub fn guest(mut self, guest: &Builder) -> Self {
        self.0.extend(guest.0.grants());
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
        let sandbox = new_sandbox(&self.0)?;
        sandbox.clone().enter().map_err(cannot_confine)?;
        Ok(Confinement(sandbox))
    }
}

pub(crate) fn new_sandbox(grants: &[Grant]) -> Result<Arc<tandem_sandbox::Sandbox>, Error> {
    tandem_sandbox::Sandbox::new(grants).map_err(cannot_confine)
}

fn cannot_confine(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Host, format!("cannot set up the sandbox: {error}"))
}

/// A sandbox that is in force. A forbidden call in it ends each of its guests.
#[derive(Clone)]
pub struct Confinement(pub(crate) Arc<tandem_sandbox::Sandbox>);

impl Confinement {
    /// Fails, naming the call, if a forbidden one was tried.
    pub fn check(&self) -> Result<(), Error> {
        self.0.violation().map_or(Ok(()), |why| Err(Error::new(ErrorKind::Host, why)))
    }
}

/// Readable once a forbidden call was tried.
impl AsFd for Confinement {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Confinement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Confinement").field(&self.0.violation()).finish()
    }
}

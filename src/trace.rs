use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Error, ErrorKind};

/// A file of mailbox events in the Chrome trace format, which Perfetto opens.
///
/// Give it to each guest with [`Builder::trace`](crate::Builder::trace). Clones are the same trace,
/// and processes that trace to one file at one time add to it, on one clock.
#[derive(Clone, Debug)]
pub struct Trace {
    pub(crate) file: Arc<tandem_machine::Trace>,
    path: PathBuf,
}

impl Trace {
    /// Creates or empties the file, unless another trace is being written to it.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = tandem_machine::Trace::create(path).map_err(|error| failed(path, &error))?;
        Ok(Self { file: Arc::new(file), path: path.into() })
    }

    /// Writes the last events, and fails if any is missing from the file. Later ones are left out.
    /// Without this call, the file is complete once the trace and its guests are dropped.
    pub fn finish(&self) -> Result<(), Error> {
        self.file.finish().map_err(|error| failed(&self.path, &error))
    }
}

fn failed(path: &Path, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Output, format!("cannot write the trace {}: {error}", path.display()))
}

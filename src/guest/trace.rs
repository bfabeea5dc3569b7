//! The trace of mailbox events, for the library's users.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tandem_devices::mailbox::Observer;
use tandem_spec::{Error, ErrorKind, Side};

use super::trace_file::TraceWriter;
use crate::link::Link;

/// A file of mailbox events in the Chrome trace format, which Perfetto opens.
///
/// Give it to each guest with [`Builder::trace`](crate::Builder::trace). Clones are the same trace,
/// and processes that trace to one file at one time add to it, on one clock.
#[derive(Clone, Debug)]
pub struct Trace {
    file: Arc<TraceWriter>,
    path: PathBuf,
}

impl Trace {
    /// Creates or empties the file, unless another trace is being written to it.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = TraceWriter::create(path).map_err(|error| failed(path, error))?;
        Ok(Self { file: Arc::new(file), path: path.into() })
    }

    /// Writes the last events, and fails if any is missing from the file. Later ones are left out.
    /// Without this call, the file is complete once the trace and its guests are dropped.
    pub fn finish(&self) -> Result<(), Error> {
        self.file.finish().map_err(|error| failed(&self.path, error))
    }

    /// Records one end of `link`, in a row of its own.
    pub(super) fn observer(&self, link: &Link, side: Side) -> Observer {
        self.file.track(format!("{}, side {} ({})", link.place, side.index(), link.mode), side)
    }
}

fn failed(path: &Path, error: std::io::Error) -> Error {
    let subject = format!("cannot write the trace {}", path.display());
    Error::from_cause(ErrorKind::Output, error).about(subject)
}

//! Where `--trace` goes.

use std::fs::File;
use std::path::{Path, PathBuf};

use tandem::{Error, StopToken, Trace};

use super::destination::Destination;
use super::report_file::{ProtectedFiles, ReportFile, cannot_write};

/// A trace is rewritten in place as it grows, which a stream does not allow. So a trace for a
/// stream is kept in a temporary file, and copied in one piece at the end.
pub(super) struct TraceOutput {
    path: PathBuf,
    file: File,
    stream: Option<ReportFile>,
}

impl TraceOutput {
    /// Empties an older trace now, so that it does not outlive a run that fails to start.
    pub(super) fn create(path: &Path, protected: &ProtectedFiles) -> Result<Self, Error> {
        if Destination::of(path) == Destination::OwnFile {
            protected.claim(path, Destination::OwnFile)?;
            return Ok(Self { path: path.into(), file: Trace::prepare_file(path)?, stream: None });
        }
        let stream = Some(ReportFile::create(path, protected)?);
        let file = tempfile::tempfile().map_err(|error| {
            cannot_write(path, format!("cannot make a temporary file: {error}; set TMPDIR"))
        })?;
        Ok(Self { path: path.into(), file, stream })
    }

    /// Starts a thread, so call it after the sandbox is entered.
    pub(super) fn start(self) -> Result<RunningTrace, Error> {
        let file = self.file.try_clone().map_err(|error| cannot_write(&self.path, error))?;
        Ok(RunningTrace { trace: Trace::in_file(file, &self.path)?, output: self })
    }
}

pub(super) struct RunningTrace {
    pub(super) trace: Trace,
    output: TraceOutput,
}

impl RunningTrace {
    /// A trace that lacks events is an error, but a stream still gets the rest.
    pub(super) fn finish(self, token: &StopToken) -> Result<(), Error> {
        let finished = self.trace.finish();
        let TraceOutput { file, stream, .. } = self.output;
        // The trace writes at explicit offsets, so the file's position is still at its start.
        finished.and(stream.map_or(Ok(()), |stream| stream.finish(file, token)))
    }
}

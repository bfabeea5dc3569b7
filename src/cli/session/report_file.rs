//! A file that tells of a run.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tandem::{Error, ErrorKind};
use tandem_spec::SystemSpec;

/// The files that a run reads, each with what it is. No report may overwrite one.
pub(super) struct Inputs(Vec<(PathBuf, &'static str)>);

impl Inputs {
    pub(super) fn of(spec: &SystemSpec, system_file: Option<&Path>) -> Self {
        let images = spec.guests.iter().flat_map(|(_, it)| it.kernel.iter().chain(&it.initrd));
        let images = images.map(|path| (path.clone(), "the kernel or the initrd"));
        Self(images.chain(system_file.map(|path| (path.into(), "the system file"))).collect())
    }

    pub(super) fn refuse_as_output(&self, path: &Path) -> Result<(), Error> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let Some(output) = identity(path) else { return Ok(()) };
        match self.0.iter().find(|(input, _)| identity(input) == Some(output)) {
            Some((_, what)) => Err(cannot_write(path, format!("it is {what}"))),
            None => Ok(()),
        }
    }
}

pub(super) struct ReportFile {
    path: PathBuf,
    file: File,
}

impl ReportFile {
    /// Empties the file before the run: a bad path shows at once, and no old verdict outlives a kill.
    pub(super) fn create(path: &Path, inputs: &Inputs) -> Result<Self, Error> {
        inputs.refuse_as_output(path)?;
        let file = File::create(path).map_err(|error| cannot_write(path, error))?;
        Ok(Self { path: path.into(), file })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, error))
    }
}

pub(super) fn cannot_write(
    path: &Path,
    why: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> Error {
    Error::from_cause(ErrorKind::Output, why).about(format!("cannot write {}", path.display()))
}

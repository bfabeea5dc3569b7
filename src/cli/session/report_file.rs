//! A file that tells of a run.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tandem::{Error, ErrorKind};
use tandem_spec::SystemSpec;

/// The files that a run reads, each with what it is. No report may overwrite one.
pub(super) struct Inputs {
    files: Vec<(PathBuf, &'static str)>,
    /// False if the system file has a mistake, so that its kernels are unknown.
    is_complete: bool,
}

impl Inputs {
    pub(super) fn of(spec: &SystemSpec, system_file: Option<&Path>) -> Self {
        let images = spec.guests.iter().flat_map(|(_, it)| tandem_machine::input_files(it));
        let images = images.map(|path| (path, "the kernel or the initrd"));
        let files = images.chain(system_file.map(|path| (path.into(), "the system file")));
        Self { files: files.collect(), is_complete: !spec.guests.is_empty() }
    }

    pub(super) fn refuse_as_output(&self, path: &Path) -> Result<(), Error> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let Some(output) = identity(path) else { return Ok(()) };
        match self.files.iter().find(|(input, _)| identity(input) == Some(output)) {
            Some((_, what)) => Err(cannot_write(path, format!("it is {what}"))),
            None => Ok(()),
        }
    }

    /// Whether `path` holds something that is no report, and so could be a kernel that is unknown.
    pub(super) fn might_include(&self, path: &Path) -> bool {
        let mut first = [0];
        !self.is_complete
            && path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok()
            && !matches!(&first, b"{" | b"<")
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

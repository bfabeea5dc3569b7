//! A file that tells of a run.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct ReportFile {
    path: PathBuf,
    file: File,
}

impl ReportFile {
    /// Empties the file before the run: a bad path shows at once, and no old verdict outlives a kill.
    pub fn create<'a>(
        path: &Path,
        inputs: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<Self, String> {
        check_not_an_input(path, inputs)?;
        let file = File::create(path).map_err(|error| cannot_write(path, error))?;
        Ok(Self { path: path.into(), file })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, error))
    }
}

pub fn check_not_an_input<'a>(
    path: &Path,
    mut inputs: impl Iterator<Item = &'a PathBuf>,
) -> Result<(), String> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if identity(path).is_some_and(|ours| inputs.any(|input| identity(input) == Some(ours))) {
        return Err(cannot_write(path, "it is the kernel or the initrd"));
    }
    Ok(())
}

pub fn cannot_write(path: &Path, why: impl Display) -> String {
    format!("cannot write {}: {why}", path.display())
}

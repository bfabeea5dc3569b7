//! `--result`: the outcome and the counters as JSON.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use tandem::Stats;

use crate::status::Verdict;

/// Fields may be added under the same version.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    outcome: &'a str,
    exit_status: u8,
    message: &'a str,
    elapsed_ms: u128,
    #[serde(flatten)]
    stats: &'a Stats,
}

pub struct ResultFile {
    path: PathBuf,
    file: File,
}

impl ResultFile {
    /// Empties the file before the run: a bad path shows at once, and no old verdict outlives a kill.
    pub fn create<'a>(
        path: &Path,
        mut inputs: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<Self, String> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        if identity(path).is_some_and(|ours| inputs.any(|input| identity(input) == Some(ours))) {
            return Err(cannot_write(path, "it is the kernel or the initrd"));
        }
        let file = File::create(path).map_err(|error| cannot_write(path, error))?;
        Ok(Self { path: path.into(), file })
    }

    pub fn write(
        mut self,
        verdict: &Verdict,
        stats: &Stats,
        elapsed: Duration,
    ) -> Result<(), String> {
        let report = Report {
            version: VERSION,
            outcome: verdict.name,
            exit_status: verdict.status,
            message: &verdict.message,
            elapsed_ms: elapsed.as_millis(),
            stats,
        };
        let json =
            serde_json::to_string_pretty(&report).map_err(|e| cannot_write(&self.path, e))?;
        self.file.write_all((json + "\n").as_bytes()).map_err(|e| cannot_write(&self.path, e))
    }
}

fn cannot_write(path: &Path, why: impl std::fmt::Display) -> String {
    format!("cannot write the result to {}: {why}", path.display())
}

//! `--log-dir`: a file for each member's output.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tandem::{Error, ONLY_GUEST, remote_names};
use tandem_spec::SystemSpec;

use super::destination::link_chain;
use super::report_file::{ProtectedFiles, ReportFile, cannot_write};

pub(super) type Writer = Box<dyn Write + Send>;

/// What reports and logs call a member.
pub(super) fn label(name: &str) -> &str {
    if name == ONLY_GUEST { "guest" } else { name }
}

/// The files of `--log-dir`, by member.
pub(super) struct Logs(BTreeMap<String, Arc<Mutex<ReportFile>>>);

impl Logs {
    pub(super) fn create(
        folder: Option<&Path>,
        spec: &SystemSpec,
        protected: &ProtectedFiles,
    ) -> Result<Self, Error> {
        let folder = folder.map_or(Ok(None), log_folder)?;
        let Some(folder) = &folder else { return Ok(Self(BTreeMap::new())) };
        std::fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))?;
        let names = spec.guests.iter().map(|it| &it.0).chain(spec.processes.iter().map(|it| &it.0));
        let remotes =
            Vec::from_iter(spec.guests.iter().flat_map(|(name, it)| remote_names(name, it)));
        let create = |name: &String| {
            let file = ReportFile::create(&folder.join(format!("{}.log", label(name))), protected)?;
            Ok((name.clone(), Arc::new(Mutex::new(file))))
        };
        names.chain(&remotes).map(create).collect::<Result<_, _>>().map(Self)
    }

    /// A writer to both the log of the member called `name` and `shown`, as far as they exist.
    pub(super) fn tee(&self, name: &str, shown: Option<Writer>) -> Option<Writer> {
        let Some(log) = self.0.get(name) else { return shown };
        Some(Box::new(Logged(log.clone(), shown.unwrap_or(Box::new(io::sink())))))
    }
}

/// Also copies what is written to a log.
struct Logged(Arc<Mutex<ReportFile>>, Writer);

impl Write for Logged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes).map_err(io::Error::other)?;
        self.1.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// The folder to make for `--log-dir`, which may be behind a symbolic link. `None` for /dev/null.
fn log_folder(path: &Path) -> Result<Option<PathBuf>, Error> {
    match path.canonicalize() {
        Ok(real) if real == Path::new("/dev/null") => Ok(None),
        _ if path.is_dir() => Ok(Some(path.into())),
        _ if path.exists() || path == Path::new("-") => {
            Err(cannot_write(path, "--log-dir takes a folder, for one log of each member"))
        }
        _ => Ok(link_chain(path).last()),
    }
}

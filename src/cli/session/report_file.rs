//! A file that tells of a run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use tandem::{Error, ErrorKind, StopToken};
use tandem_emulator::meeting::canonical;
use tandem_spec::{GuestSpec, SystemSpec};

use super::destination::{Destination, identity, link_chain};
use crate::stdio::{self, Raw};

/// The files that no report may overwrite: those that the run uses, and its other reports.
pub(super) struct ProtectedFiles {
    /// Each with what it is.
    files: Vec<(PathBuf, &'static str)>,
    /// False if the system file has a mistake, so that its kernels are unknown.
    is_complete: bool,
    /// The reports so far, by the identity of their files.
    reports: RefCell<BTreeMap<(u64, u64), Destination>>,
}

impl ProtectedFiles {
    pub(super) fn of(spec: &SystemSpec, system_file: Option<&Path>) -> Self {
        let files = spec.guests.iter().flat_map(|(_, guest)| files_of(guest));
        let files = files.chain(system_file.map(|path| (path.into(), "the system file")));
        let is_complete = !spec.guests.is_empty();
        Self { files: files.collect(), is_complete, reports: RefCell::default() }
    }

    /// Opens `path` for one more report, and empties nothing.
    pub(super) fn claim(&self, path: &Path, destination: Destination) -> Result<File, Error> {
        if let Some((_, what)) = self.files.iter().find(|it| is_same_file(&it.0, path)) {
            return Err(cannot_write(path, format!("it is {what}")));
        }
        let file = destination.open(path).map_err(|error| cannot_write(path, error))?;
        let metadata = file.metadata().map_err(|error| cannot_write(path, error))?;
        // Reports can follow each other in a stream, but a file holds only one.
        if let Some(other) = self.reports.borrow_mut().insert(identity(&metadata), destination)
            && [other, destination].contains(&Destination::OwnFile)
        {
            let why = "another report or log of this run goes to the same file; give each its own";
            return Err(cannot_write(path, why));
        }
        Ok(file)
    }

    /// Whether `path` holds something that is no report, and so could be a kernel that is unknown.
    pub(super) fn might_include(&self, path: &Path) -> bool {
        let mut first = [0; 2];
        !self.is_complete
            && Destination::of(path) == Destination::OwnFile
            && File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok()
            && !matches!(&first, [b'{' | b'<', _] | b"[\n")
    }
}

/// The files that `guest` reads or writes, each with what it is.
fn files_of(guest: &GuestSpec) -> Vec<(PathBuf, &'static str)> {
    let mut files = Vec::new();
    for path in tandem_machine::input_files(guest) {
        let is_firmware = guest.remoteproc.iter().any(|remote| remote.firmware == path);
        let what =
            if is_firmware { "a remote processor's firmware" } else { "the kernel or the initrd" };
        files.push((path, what));
    }
    let symbols = guest.kernel.as_ref().map(|kernel| kernel.with_file_name("vmlinux"));
    files.extend(symbols.filter(|it| it.is_file()).map(|it| (it, "the kernel's symbol file")));
    let memories = guest.sockets.ivshmem_plain.iter();
    files.extend(memories.map(|it| (it.file.clone(), "the shared memory of --ivshmem-plain")));
    files.extend(guest.core.clone().map(|path| (path, "the core file")));
    files
}

/// Whether both paths lead to one file, which need not exist yet.
fn is_same_file(one: &Path, other: &Path) -> bool {
    let place = |path| canonical(&link_chain(path).last()?).ok();
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => identity(&one) == identity(&other),
        _ => place(one).is_some_and(|it| Some(it) == place(other)),
    }
}

pub(super) struct ReportFile {
    path: PathBuf,
    file: File,
    is_stream: bool,
}

impl ReportFile {
    /// Empties the file before the run: a bad path shows at once, and no old verdict outlives a kill.
    /// A stream keeps what it holds.
    pub(super) fn create(path: &Path, protected: &ProtectedFiles) -> Result<Self, Error> {
        let destination = Destination::of(path);
        let file = protected.claim(path, destination)?;
        let is_stream = destination != Destination::OwnFile;
        if !is_stream {
            file.set_len(0).map_err(|error| cannot_write(path, error))?;
        }
        Ok(Self { path: path.into(), file, is_stream })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.copy_from(bytes)
    }

    /// Writes a report that [`Self::finish`] will replace. A stream cannot take one back, so it gets none.
    pub(super) fn write_draft(&self, report: &str) {
        if !self.is_stream {
            // If this fails, so does the final report, with its own message.
            let _ = self.file.write_all_at(report.as_bytes(), 0);
        }
    }

    fn copy_from(&mut self, mut source: impl Read) -> Result<(), Error> {
        if self.is_stream {
            // Another descriptor may have added to the same file. A pipe has no end to seek.
            let _ = self.file.seek(SeekFrom::End(0));
        }
        let mut target = Raw(&self.file);
        io::copy(&mut source, &mut target).map(drop).map_err(|error| {
            Error::output(error).about(format!("cannot write {}", self.path.display()))
        })
    }

    /// Writes the whole report. The reader of a stream may stall, so after a stop it gets a limited
    /// time: nothing else would let a signal end the process.
    pub(super) fn finish(
        mut self,
        source: impl Read + Send + 'static,
        token: &StopToken,
    ) -> Result<(), Error> {
        if !self.is_stream {
            self.file.set_len(0).map_err(|error| cannot_write(&self.path, error))?;
            return self.copy_from(source);
        }
        let (path, (sender, done)) = (self.path.clone(), mpsc::channel());
        stdio::spawn("report", move || _ = sender.send(self.copy_from(source)))
            .map_err(|error| cannot_write(&path, error))?;
        stdio::await_writer(&done, || token.reason().is_some())
            .unwrap_or_else(|| Err(cannot_write(&path, "its reader does not take the report")))
    }
}

pub(super) fn cannot_write(
    path: &Path,
    why: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> Error {
    Error::from_cause(ErrorKind::Output, why).about(format!("cannot write {}", path.display()))
}

//! A guest's memory and registers as an ELF core file, for gdb.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tandem_machine::{Activity, Boot};
use tandem_postmortem::{AddressSpace, Fault, was_reset_by_kvm, write_core};
use tandem_spec::{Error, ErrorKind, GuestSpec};

use super::last_state::LastState;
use crate::guest::builder::vmlinux_beside;
use crate::guest::diagnostics::Diagnostics;

/// The file of `--core`. It is emptied at the start, so that no older core is taken for this run's.
pub(super) struct CoreFile {
    path: PathBuf,
    file: File,
}

impl CoreFile {
    pub(super) fn create(path: &Path, spec: &GuestSpec) -> Result<Self, Error> {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let open = || {
            let mut inputs = tandem_machine::input_files(spec).chain(vmlinux_beside(spec));
            if path.metadata().is_ok_and(|it| !it.is_file()) {
                return Err(std::io::Error::other("it is not a regular file"));
            } else if identity(path)
                .is_some_and(|core| inputs.any(|it| identity(&it) == Some(core)))
            {
                return Err(std::io::Error::other("it is one of the guest's own files"));
            }
            let file =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            file.try_lock()
                .map_err(|_| std::io::Error::other("another guest writes its core there"))?;
            file.set_len(0).map(|()| file)
        };
        let file = open()
            .map_err(|error| Error::from_cause(ErrorKind::Output, error).about(subject(path)))?;
        Ok(Self { path: path.into(), file })
    }

    /// Returns a line that says how it went. The run has failed already, so an error changes no status.
    pub(super) fn write(
        &self,
        diagnostics: &Diagnostics,
        boot: &Boot,
        last_state: &LastState,
    ) -> String {
        let (memory, crashed) = (boot.memory(), boot.crashed_vcpu());
        let views = last_state
            .vcpus
            .iter()
            .enumerate()
            .filter_map(|(index, view)| Some((index, view.as_ref()?)));
        let views = views
            .filter(|(_, view)| view.activity != Activity::NotStarted && !was_reset_by_kvm(view));
        let mut threads = Vec::from_iter(views.map(|(index, view)| (index, view.registers)));
        // gdb begins with the first thread.
        threads.sort_by_key(|it| Some(it.0) != crashed);
        if let Some((_, registers)) = threads.first_mut().filter(|it| Some(it.0) == crashed) {
            let space = AddressSpace::new(&memory, registers);
            let fault = Fault::recorded(&diagnostics.image.of(&space), &space, registers);
            *registers = fault.map_or(*registers, |it| it.registers);
        }
        match write_core(
            &self.file,
            &memory,
            &memory.ranges(),
            &threads,
            diagnostics.image.is_32_bit(),
        ) {
            Ok(()) => format!("its core is in {}", self.path.display()),
            Err(error) => format!("{}: {error}", subject(&self.path)),
        }
    }
}

fn subject(path: &Path) -> String {
    format!("cannot write the core file {}", path.display())
}

//! Finds or builds a busybox that needs no shared library.

use std::path::{Path, PathBuf};
use std::process::Command;

use tandem_spec::Error;

use crate::cache::Cache;
use crate::config::Settings;
use crate::context::{BuildContext, Job};
use crate::files::{self, failure};
use crate::sources::BUSYBOX;
use crate::tools;

/// Laid over busybox's defaults. Its small modprobe takes no parameters from the kernel's command
/// line, and its tc does not compile with the headers of Linux 6.8 or later.
const SETTINGS: &str = "\
CONFIG_STATIC=y
CONFIG_MODPROBE_SMALL=n
CONFIG_TC=n
";

impl BuildContext<'_> {
    /// The installed one if it is static, or else the distribution's, or else one built here.
    pub(crate) fn busybox(&self) -> Result<PathBuf, Error> {
        if !BUSYBOX.is_overridden() {
            if let Some(installed) = which::which("busybox").ok().filter(|it| is_static(it)) {
                return Ok(installed);
            }
            if let Some(package) = self.package("busybox-static", &["busybox-static"])? {
                let found = files::below(&package).find(|it| it.ends_with("bin/busybox"));
                return found
                    .ok_or_else(|| failure(format!("{} has no busybox", package.display())));
            }
        }
        let name = Cache::name_from_checksum("busybox", &BUSYBOX.checksum()?);
        Ok(self.entry(&name, |job, folder| self.build_busybox(job, folder))?.join("busybox"))
    }

    fn build_busybox(&self, job: &Job, folder: &Path) -> Result<(), Error> {
        tools::require(
            "build busybox",
            [tools::GCC, tools::MAKE, tools::STATIC_LIBC, BUSYBOX.unpacker],
        )?;
        let tree = folder.join("source");
        files::make_folder(&tree)?;
        BUSYBOX.fetch(self, job, &tree)?;
        self.progress.step("building busybox");
        job.run(tools::make(&tree).arg("defconfig"))?;
        let (mut settings, file) = (Settings::default(), tree.join(".config"));
        settings.add(&(files::read_text(&file)? + SETTINGS)).map_err(failure)?;
        // Its kconfig has no olddefconfig, and would ask about the options that the change uncovers.
        files::write(&file, settings.text())?;
        job.run(Command::new("sh").args(["-c", "yes '' | make oldconfig"]).current_dir(&tree))?;
        job.run_counting(tools::make(&tree).arg("busybox"), |done| {
            self.progress.compiled(done, 600)
        })?;
        files::copy_into(&tree.join("busybox"), folder)?;
        files::remove_folder(&tree)
    }
}

fn is_static(program: &Path) -> bool {
    Command::new("ldd").arg(program).output().is_ok_and(|it| !it.status.success())
}

//! Runs the kernel's own build system in one build folder: configure, compile and link.

use std::cell::Cell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tandem_spec::Error;

use crate::compression::{COMPRESSIONS, Compression};
use crate::config::Settings;
use crate::context::{BuildContext, Job};
use crate::files::{self, failure};
use crate::{embedded, module_symbols, tools};

/// About how many files our configuration compiles.
const USUAL_FILES: u64 = 1200;

/// A kernel's build folder, locked. A build that was interrupted goes on in it.
pub(crate) struct Objects<'a> {
    pub(crate) context: &'a BuildContext<'a>,
    pub(crate) job: Job<'a>,
    pub(crate) tree: PathBuf,
    pub(crate) folder: PathBuf,
}

impl Objects<'_> {
    fn make(&self) -> Command {
        let mut make = tools::make(&self.tree);
        make.arg(assignment("O=", &self.folder))
            .args(["KBUILD_BUILD_USER=tandem", "KBUILD_BUILD_HOST=tandem"]);
        make
    }

    /// Applies `settings`, and fails if the result lacks one of `required`.
    pub(crate) fn configure(&self, settings: &Settings, required: &Settings) -> Result<(), Error> {
        let (file, mark) = (self.folder.join(".config"), self.folder.join("configured"));
        if mark.exists() {
            // The user's tree may have new options since.
            return self.job.run(self.make().arg("olddefconfig")).map(drop);
        }
        self.context.progress.step("configuring Linux");
        files::make_folder(&self.folder)?;
        self.job.run(self.make().arg("tinyconfig"))?;
        files::write(&file, files::read_text(&file)? + &settings.text())?;
        self.job.run(self.make().arg("olddefconfig"))?;
        let mut result = Settings::default();
        result.add(&files::read_text(&file)?).map_err(failure)?;
        match &required.missing_from(&result)[..] {
            [] => files::write(&mark, ""),
            dropped => Err(failure(format!(
                "this kernel does not take the settings: {}",
                dropped.join(" ")
            ))),
        }
    }

    pub(crate) fn compile(&self) -> Result<(), Error> {
        let initramfs = self.folder.join("initramfs.cpio");
        // The kernel needs some initramfs to link, and the real one needs the kernel's modules.
        files::write(&initramfs, "")?;
        self.job.run(self.make().arg("modules_prepare"))?;
        module_symbols::zero_section_addresses(&self.folder)?;
        let is_object = |path: &PathBuf| path.extension() == Some("o".as_ref());
        let (before, has_begun) =
            (files::below(&self.folder).filter(is_object).count() as u64, Cell::new(false));
        let compiled = |count| {
            if !has_begun.replace(true) {
                self.context.progress.step("building Linux");
            }
            self.context.progress.compiled(count, USUAL_FILES.saturating_sub(before));
        };
        self.job.run_counting(self.make().args(["vmlinux", "modules"]), compiled).map(drop)
    }

    /// Builds our modules and the initramfs, and then the image. Returns the kernel's release.
    pub(crate) fn link(&self, compression: Compression) -> Result<String, Error> {
        self.context.progress.step("building Tandem's modules, and linking the image");
        let (ours, job) = (self.folder.join("tandem"), &self.job);
        files::make_empty_folder(&ours)?;
        embedded::extract(&["linux", "include"], &ours)?;
        job.run(self.make().arg(assignment("M=", &ours)).arg("modules"))?;

        let release = files::read_text(&self.folder.join("include/config/kernel.release"))?;
        let (release, stage) = (release.trim(), ours.join("rootfs"));
        let modules = Vec::from_iter(
            files::below(&self.folder).filter(|it| it.extension() == Some("ko".as_ref())),
        );
        let installed = stage.join("lib/modules").join(release);
        files::make_folder(&installed)?;
        // The modules in the build folder keep their debug information.
        for module in modules {
            job.run(
                Command::new("strip")
                    .arg("--strip-debug")
                    .arg(files::copy_into(&module, &installed)?),
            )?;
        }
        job.run(
            Command::new(self.context.busybox()?).args(["depmod", "-b"]).arg(&stage).arg(release),
        )?;
        let mut root = self.context.guest_root(job, &ours.join("programs"))?;
        for file in files::below(&stage) {
            root.add_file(file.strip_prefix(&stage).unwrap_or(&file), files::read(&file)?);
        }
        root.write(&self.folder.join("initramfs.cpio"))?;

        let mut config = Command::new(self.tree.join("scripts/config"));
        config.current_dir(&self.folder);
        for (name, each) in COMPRESSIONS {
            let switch = if each == compression { "--enable" } else { "--disable" };
            config.args([switch, &format!("KERNEL_{name}")]);
        }
        job.run(&mut config)?;
        job.run(self.make().args(["olddefconfig", "bzImage"]))?;
        if files::read_text(&self.folder.join(".config"))?.contains("\nCONFIG_GDB_SCRIPTS=y") {
            job.run(self.make().arg("scripts_gdb"))?;
            module_symbols::list_init_and_exit_code(&self.folder)?;
        }
        Ok(release.into())
    }
}

pub(crate) fn assignment(start: &str, path: &Path) -> OsString {
    OsString::from_iter([start.as_ref(), path.as_os_str()])
}

/// Linux's makefiles put paths into shell commands as they are.
pub(crate) fn check_for_make(path: &Path) -> Result<(), Error> {
    let is_plain = |it: &char| it.is_alphanumeric() || "/._-+@~".contains(*it);
    match path.to_string_lossy().chars().find(|it| !is_plain(it)) {
        Some(odd) => Err(failure(format!(
            "Linux cannot be built in {path:?}, since its makefiles take no {odd:?} in a path"
        ))),
        None => Ok(()),
    }
}

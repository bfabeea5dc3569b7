//! Packs an initramfs: as root's files and with device nodes, and without being root.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::newc;
use tandem_spec::Error;

use crate::context::{BuildContext, Job};
use crate::files::{self, cannot};
use crate::{embedded, tools};

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const CHARACTER_DEVICE: u32 = 0o020_000;
const CONSOLE: (u32, u32) = (5, 1);

/// Each entry's mode and content, by its path. In this order, a folder comes before what it holds.
#[derive(Default)]
pub(crate) struct Archive(BTreeMap<PathBuf, (u32, Vec<u8>)>);

impl Archive {
    fn add(&mut self, path: impl AsRef<Path>, mode: u32, content: impl Into<Vec<u8>>) {
        let path = path.as_ref();
        for folder in path.ancestors().skip(1).filter(|it| it.parent().is_some()) {
            self.0.entry(folder.into()).or_insert((FOLDER | 0o755, Vec::new()));
        }
        self.0.insert(path.into(), (mode, content.into()));
    }

    pub(crate) fn add_file(&mut self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) {
        self.add(path, FILE | 0o644, content);
    }

    pub(crate) fn add_program(&mut self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) {
        self.add(path, FILE | 0o755, content);
    }

    /// What every initramfs of ours begins with.
    pub(crate) fn with_busybox(busybox: &Path) -> Result<Self, Error> {
        let mut archive = Self::default();
        archive.add_program("bin/busybox", files::read(busybox)?);
        archive.add("dev/console", CHARACTER_DEVICE | 0o600, []);
        Ok(archive)
    }

    pub(crate) fn write(&self, file: &Path) -> Result<(), Error> {
        files::write(file, self.bytes().map_err(cannot("pack", file))?)
    }

    fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for ((path, (mode, content)), inode) in self.0.iter().zip(1..) {
            let header = newc::Builder::new(&path.to_string_lossy()).ino(inode).mode(*mode);
            let (major, minor) = if mode & !0o7777 == CHARACTER_DEVICE { CONSOLE } else { (0, 0) };
            let size = content.len().try_into().map_err(io::Error::other)?;
            let mut entry = header.rdev_major(major).rdev_minor(minor).write(&mut bytes, size);
            entry.write_all(content)?;
            entry.finish()?;
        }
        newc::trailer(bytes)
    }
}

impl BuildContext<'_> {
    /// A guest's root, without kernel modules. Its programs are compiled in `scratch`.
    pub(crate) fn guest_root(&self, job: &Job, scratch: &Path) -> Result<Archive, Error> {
        tools::require("build the guest's programs", [tools::GCC, tools::STATIC_LIBC])?;
        let busybox = self.busybox()?;
        let mut root = Archive::with_busybox(&busybox)?;
        // Linux would fall back to busybox's init, which knows nothing of our set-up.
        let applets = job.run(Command::new(&busybox).arg("--list"))?;
        for applet in applets.lines().filter(|it| !["busybox", "init", "linuxrc"].contains(it)) {
            root.add(format!("bin/{applet}"), LINK | 0o777, "busybox");
        }
        for (path, content) in embedded::files_in("rootfs") {
            root.add(path, FILE | if path.starts_with("etc") { 0o644 } else { 0o755 }, content);
        }
        let folders =
            "etc/dev/mqueue etc/dev/pts etc/dev/shm lib/modules mnt proc root run sys var/log";
        folders.split(' ').for_each(|folder| root.add(folder, FOLDER | 0o755, []));
        ["tmp", "var/tmp"].iter().for_each(|folder| root.add(folder, FOLDER | 0o1777, []));
        for (link, target) in [
            ("usr/bin/env", "/bin/env"),
            ("var/run", "/run"),
            ("etc/mtab", "/proc/self/mounts"),
            ("etc/dev/fd", "/proc/self/fd"),
            ("etc/dev/stdin", "fd/0"),
            ("etc/dev/stdout", "fd/1"),
            ("etc/dev/stderr", "fd/2"),
        ] {
            root.add(link, LINK | 0o777, target);
        }

        let is_c = |path: &PathBuf| path.extension() == Some("c".as_ref());
        embedded::extract(&["include"], scratch)?;
        let agent = embedded::extract(&["agent"], scratch)?.into_iter().filter(is_c).collect();
        let tools = embedded::extract(&["tools"], scratch)?.into_iter();
        let tools = tools.map(|source| (source.with_extension(""), vec![source]));
        for (program, sources) in tools.chain([(scratch.join("agent"), agent)]) {
            let mut gcc = Command::new("gcc");
            gcc.args(["-O2", "-static", "-s", "-pthread", "-I"]).arg(scratch).args(sources);
            job.run(gcc.arg("-o").arg(&program))?;
            let name = program.file_name().unwrap_or_default();
            root.add_program(Path::new("bin").join(name), files::read(&program)?);
        }
        Ok(root)
    }
}

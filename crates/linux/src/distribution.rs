//! Gives a kernel that was built elsewhere an initramfs, with the modules that it needs to boot here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tandem_spec::Error;

use crate::cache::{ABOUT, Cache};
use crate::context::{BuildContext, Job};
use crate::embedded;
use crate::files::{self, cannot};
use crate::initramfs::Archive;
use crate::tools::{self, Tool};

const INITRAMFS: &str = "initramfs.cpio";
const GUEST_MODULES: [&str; 6] =
    ["virtio_pci", "virtio_console", "virtio_balloon", "9pnet_virtio", "9p", "overlay"];
/// The version's place is a 16-bit number, so it lies within this many bytes.
const SETUP_BYTES: u64 = 68 << 10;

/// The release of the bzImage that begins with `setup`, as `uname -r` would print it.
pub fn release(setup: &[u8]) -> Option<&str> {
    let pointer =
        setup.get(0x20e..)?.first_chunk().filter(|_| setup[0x202..].starts_with(b"HdrS"))?;
    let version = setup.get(0x200 + usize::from(u16::from_le_bytes(*pointer))..)?;
    let release = str::from_utf8(version.split(|&byte| byte == b' ' || byte == 0).next()?).ok()?;
    // It becomes part of a path.
    let is_plain = release.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/');
    Some(release).filter(|it| is_plain && it.starts_with(|it: char| it.is_ascii_digit()))
}

/// The modules that must be loaded before `module`, from its `.modinfo` section.
pub fn dependencies(module: &[u8]) -> Vec<String> {
    let field = module.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"depends="));
    let names = String::from_utf8_lossy(field.unwrap_or_default()).replace('-', "_");
    names.split(',').filter(|it| !it.is_empty()).map(String::from).collect()
}

/// A kernel, and the folder of its modules if it has one.
pub struct InstalledKernel {
    path: PathBuf,
    release: String,
    modules: Option<PathBuf>,
}

impl InstalledKernel {
    /// `None` if `path` is no bzImage that can be read.
    pub fn at(path: &Path) -> Option<Self> {
        let (path, mut setup) = (path.canonicalize().ok().filter(|it| it.is_file())?, Vec::new());
        File::open(&path).ok()?.take(SETUP_BYTES).read_to_end(&mut setup).ok()?;
        let (release, folder) = (release(&setup)?.to_owned(), path.parent()?);
        // A package that is unpacked, and not installed, has them beside its `boot`.
        let roots = [folder.parent().unwrap_or(folder), Path::new("/")];
        let places = roots.iter().flat_map(|root| ["lib", "usr/lib"].map(|lib| root.join(lib)));
        let places = places.map(|lib| lib.join("modules").join(&release));
        // Arch and Fedora keep the kernel among its modules.
        let among = Some(folder.to_owned()).filter(|it| it.ends_with(&release));
        let modules = among.into_iter().chain(places).find(|it| it.join("kernel").is_dir());
        Some(Self { path, release, modules })
    }

    /// As [`Self::at`], for a kernel that has modules and is named as distributions name theirs. A
    /// developer's own bzImage may have an initramfs built in, which ours must not replace.
    pub fn of_distribution(path: &Path) -> Option<Self> {
        let is_named = |it: &Path| {
            it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"vmlinuz"))
        };
        if !is_named(path) && !is_named(&path.canonicalize().ok()?) {
            return None;
        }
        Self::at(path).filter(|kernel| kernel.modules.is_some())
    }

    /// Tandem's initramfs for a guest with this kernel.
    pub fn guest_initramfs(&self, context: &BuildContext) -> Result<PathBuf, Error> {
        let name = self.entry_name("initramfs", embedded::fingerprint())?;
        let entry = context.entry(&name, |job, folder| {
            context.progress.step(&format!("making an initramfs for Linux {}, once", self.release));
            let scratch = folder.join("scratch");
            let root = context.guest_root(job, &scratch)?;
            files::remove_folder(&scratch)?;
            files::write(&folder.join(ABOUT), format!("an initramfs for Linux {}", self.release))?;
            self.pack(job, root, &GUEST_MODULES, folder)
        });
        Ok(entry?.join(INITRAMFS))
    }

    /// An initramfs of busybox, these `scripts` by their names, and `modules`.
    pub fn host_initramfs(
        &self,
        context: &BuildContext,
        scripts: &[(&str, &str)],
        modules: &[&str],
    ) -> Result<PathBuf, Error> {
        let inputs = scripts.iter().map(|it| it.1).chain(modules.iter().copied());
        let name = self.entry_name("host", inputs.map(str::as_bytes))?;
        let entry = context.entry(&name, |job, folder| {
            let mut root = Archive::with_busybox(&context.busybox()?)?;
            scripts.iter().for_each(|&(name, text)| root.add_program(name, text));
            self.pack(job, root, modules, folder)
        });
        Ok(entry?.join(INITRAMFS))
    }

    fn entry_name<'a>(
        &self,
        kind: &str,
        inputs: impl Iterator<Item = &'a [u8]>,
    ) -> Result<String, Error> {
        let file = self.path.metadata().map_err(cannot("read", &self.path))?;
        let kernel = format!("{:?} {:?} {} {}", self.path, self.modules, file.len(), file.mtime());
        let mut all = vec![kernel.as_bytes()];
        inputs.for_each(|input| all.push(input));
        Ok(Cache::name(kind, all))
    }

    /// Adds `wanted` and what they need to /first, numbered in the order in which to load them. A
    /// module that is not there is built in, or the kernel lacks it; init says so if it matters.
    fn pack(
        &self,
        job: &Job,
        mut root: Archive,
        wanted: &[&str],
        folder: &Path,
    ) -> Result<(), Error> {
        let named = |path: PathBuf| {
            let (name, _) = path.file_name()?.to_str()?.split_once(".ko")?;
            Some((name.replace('-', "_"), path))
        };
        let all = self.modules.iter().flat_map(|it| files::below(it));
        let mut loader =
            Loader { job, left: all.filter_map(named).collect(), order: Vec::new(), folder };
        wanted.iter().try_for_each(|name| loader.load(name))?;
        for ((name, module), number) in loader.order.into_iter().zip(10..) {
            root.add_file(format!("first/{number}-{name}.ko"), module);
        }
        root.write(&folder.join(INITRAMFS))
    }
}

struct Loader<'a> {
    job: &'a Job<'a>,
    left: BTreeMap<String, PathBuf>,
    order: Vec<(String, Vec<u8>)>,
    folder: &'a Path,
}

impl Loader<'_> {
    fn load(&mut self, name: &str) -> Result<(), Error> {
        let Some(path) = self.left.remove(name) else { return Ok(()) };
        let module = self.decompress(&path)?;
        dependencies(&module).iter().try_for_each(|name| self.load(name))?;
        self.order.push((name.into(), module));
        Ok(())
    }

    /// Done here, because not every busybox or kernel can.
    fn decompress(&self, path: &Path) -> Result<Vec<u8>, Error> {
        let (program, tool) = match path.extension().and_then(|it| it.to_str()) {
            Some("xz") => ("xz", tools::XZ),
            Some("zst") => ("zstd", Tool::program("zstd")),
            Some("gz") => ("gzip", Tool::program("gzip")),
            _ => return files::read(path),
        };
        tools::require(&format!("unpack {}", path.display()), [tool])?;
        let copy = files::copy_into(path, self.folder)?;
        self.job.run(Command::new(program).arg("-d").arg(&copy))?;
        let plain = copy.with_extension("");
        let module = files::read(&plain);
        // zstd keeps its input.
        for file in [copy, plain] {
            let _ = std::fs::remove_file(file);
        }
        module
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::Silent;

    #[test]
    fn modules_come_after_those_that_they_need_whatever_their_compression() {
        let folder = tempfile::tempdir().unwrap();
        let (boot, modules) =
            (folder.path().join("boot"), folder.path().join("usr/lib/modules/6.1-x/kernel"));
        for path in [&boot, &modules] {
            files::make_folder(path).unwrap();
        }
        let mut image = vec![0; 0x300];
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20f] = 1;
        image.extend(b"6.1-x (someone@somewhere)\0");
        for name in ["vmlinuz-6.1-x", "bzImage"] {
            files::write(&boot.join(name), &image).unwrap();
        }
        for (name, needs, packer) in [
            ("top", "mid-dle,built_in", "xz"),
            ("mid-dle", "low", "gzip"),
            ("low", "top", "true"),
            ("other", "", "true"),
        ] {
            let file = modules.join(name).with_extension("ko");
            files::write(&file, format!("\0depends={needs}\0")).unwrap();
            assert!(Command::new(packer).arg(file).status().unwrap().success());
        }

        assert!(InstalledKernel::of_distribution(&boot.join("bzImage")).is_none());
        let kernel = InstalledKernel::of_distribution(&boot.join("vmlinuz-6.1-x")).unwrap();
        let context = BuildContext { cache: Cache::at(folder.path()).unwrap(), progress: &Silent };
        kernel.pack(&context.begin("test").unwrap(), Archive::default(), &["top"], &boot).unwrap();
        let archive = files::read_text(&boot.join(INITRAMFS)).unwrap();
        let names = archive.split("first/").skip(1).flat_map(|it| it.split('\0').next());
        assert_eq!(Vec::from_iter(names), ["10-low.ko", "11-mid_dle.ko", "12-top.ko"]);
        assert!(archive.contains("depends=mid-dle,built_in"));
    }
}

//! The folder in which sources and results are kept. Each entry is a folder that is there whole, or
//! not at all.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tandem_spec::Error;

use crate::files::{self, cannot, failure};

const KEY_DIGITS: usize = 16;
/// The start of each kind of entry's name, and what it holds.
const KINDS: [(&str, &str); 6] = [
    ("guest", "a Linux guest, ready to boot"),
    ("kernel", "a kernel's build folder, for modules"),
    ("linux", "the source of Linux"),
    ("busybox", "busybox"),
    ("initramfs", "an initramfs for a distribution's kernel"),
    ("host", "the emulated host's initramfs"),
];
pub(crate) const PACKAGES: &str = "debian";
/// A file in an entry that says more of what it is.
pub(crate) const ABOUT: &str = "about";

/// Where Tandem keeps what it has fetched and built.
#[derive(Clone, Debug)]
pub struct Cache(PathBuf);

/// One folder of the cache.
#[derive(Debug)]
pub struct CacheEntry {
    /// The folder's name.
    pub name: String,
    /// What it is.
    pub about: String,
    /// The space that it takes.
    pub bytes: u64,
}

impl Cache {
    /// `$TANDEM_CACHE`, or `tandem` in the user's cache folder.
    pub fn of_user() -> Result<Self, Error> {
        let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let usual =
            || variable("XDG_CACHE_HOME").or(std::env::home_dir().map(|it| it.join(".cache")));
        let path = variable("TANDEM_CACHE").or_else(|| Some(usual()?.join("tandem")));
        Self::at(&path.ok_or_else(|| failure("there is no home folder; set TANDEM_CACHE"))?)
    }

    pub(crate) fn at(path: &Path) -> Result<Self, Error> {
        Ok(Self(std::path::absolute(path).map_err(cannot("find", path))?))
    }

    /// The folder, which may not exist yet.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The name of the entry of `kind` that is made from `inputs`.
    pub fn name<'a>(kind: &str, inputs: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut hash = Sha256::new();
        for input in inputs {
            hash.update(input.len().to_le_bytes());
            hash.update(input);
        }
        Self::name_from_checksum(kind, &hex(&hash.finalize()))
    }

    pub(crate) fn name_from_checksum(kind: &str, checksum: &str) -> String {
        format!("{kind}-{checksum:.KEY_DIGITS$}")
    }

    /// Opens the lock file called `name`, and does not lock it.
    pub(crate) fn lock_file(&self, name: &str) -> Result<File, Error> {
        let folder = self.0.join("locks");
        let advise = |error: Error| error.followed_by("; TANDEM_CACHE can name another folder");
        files::make_folder(&folder).map_err(advise)?;
        let path = folder.join(name.replace('/', "-"));
        let opened = File::options().read(true).append(true).create(true).open(&path);
        opened.map_err(cannot("open", &path)).map_err(advise)
    }

    /// Tandem's own entries, also those that were begun and not finished. `TANDEM_CACHE` may name a
    /// folder that holds other things too.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let describe = |name: String| {
            let about = about(&name)?;
            let folder = self.0.join(&name);
            let about = files::read_text(&folder.join(ABOUT)).unwrap_or(about.into());
            let sizes =
                files::below(&folder).flat_map(|it| it.metadata()).map(|it| 512 * it.blocks());
            Some(CacheEntry { name, about, bytes: sizes.sum() })
        };
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        let folders = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        let mut names = Vec::from_iter(folders.flat_map(|it| it.file_name().into_string()));
        // `TANDEM_CACHE` may name a source package, whose own `debian` folder must not be removed.
        // The folder is ours only if we have a lock file for a package in it.
        let mut locks = files::below(&self.0.join("locks"));
        if !locks.any(|it| {
            it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"debian-"))
        }) {
            names.retain(|name| name != PACKAGES);
        }
        names.sort();
        names.into_iter().filter_map(describe).collect()
    }

    /// Fails while a build runs. A guest that runs has its files open, and goes on.
    pub fn remove(&self, entries: &[CacheEntry]) -> Result<(), Error> {
        let in_use = self.lock_file("cache")?;
        in_use.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                failure("a build is using the cache; try again when it has ended")
            }
            TryLockError::Error(error) => cannot("lock", &self.0)(error),
        })?;
        for CacheEntry { name, .. } in entries {
            // Under its own name, an entry that was half removed would pass for a whole one.
            let (folder, doomed) = (self.0.join(name), self.0.join(name).with_extension("old"));
            if folder != doomed {
                files::remove_folder(&doomed).and_then(|()| files::rename(&folder, &doomed))?;
            }
            files::remove_folder(&doomed)?;
        }
        Ok(())
    }
}

fn about(name: &str) -> Option<&'static str> {
    if let Some(whole) = name.strip_suffix(".new").or(name.strip_suffix(".old")) {
        return about(whole).and(Some("unfinished"));
    }
    if name == PACKAGES {
        return Some("packages of the distribution, unpacked");
    }
    let (kind, key) = name.split_once('-')?;
    let is_key = key.len() == KEY_DIGITS && key.bytes().all(|it| it.is_ascii_hexdigit());
    KINDS.iter().find(|it| it.0 == kind && is_key).map(|it| it.1)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

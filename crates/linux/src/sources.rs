//! The source trees of Linux and busybox: pinned tarballs, or the one in the distribution's package.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};
use tandem_spec::Error;

use crate::cache::{Cache, hex};
use crate::context::{BuildContext, Job};
use crate::files::{self, failure};
use crate::tools::{self, Tool};

/// A release of a project, and the variables by which a user names another.
pub(crate) struct Tarball {
    /// `PREFIX_URL` and `PREFIX_SHA256` are the variables.
    prefix: &'static str,
    url: &'static str,
    sha256: &'static str,
    pub(crate) unpacker: Tool,
}

pub(crate) const LINUX: Tarball = Tarball {
    prefix: "TANDEM_LINUX",
    url: "https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.12.60.tar.xz",
    sha256: "a63096b2147411d683cecbf87622bb2ff4885bac2b3641d3d4f10250c89cdcf8",
    unpacker: tools::XZ,
};

pub(crate) const BUSYBOX: Tarball = Tarball {
    prefix: "TANDEM_BUSYBOX",
    url: "https://busybox.net/downloads/busybox-1.36.1.tar.bz2",
    sha256: "b8cc24c9574d809e7279c3be349795c5d5ceb6fdf19ca709f80cde50e47de314",
    unpacker: Tool::program("bzip2"),
};

impl Tarball {
    fn variable(&self, name: &str) -> Option<String> {
        let value = std::env::var(format!("{}_{name}", self.prefix)).ok()?;
        Some(value.trim().to_owned()).filter(|it| !it.is_empty())
    }

    /// Whether the user has named a tarball, which then comes before a package.
    pub(crate) fn is_overridden(&self) -> bool {
        self.variable("URL").or(self.variable("SHA256")).is_some()
    }

    pub(crate) fn checksum(&self) -> Result<String, Error> {
        let checksum = self.variable("SHA256").unwrap_or(self.sha256.into()).to_lowercase();
        if checksum.len() != 64 || !checksum.bytes().all(|it| it.is_ascii_hexdigit()) {
            let prefix = self.prefix;
            return Err(failure(format!(
                "{prefix}_SHA256 is {checksum:?}, not 64 hexadecimal digits"
            )));
        }
        Ok(checksum)
    }

    /// Downloads it, checks it, and unpacks it into `folder`.
    pub(crate) fn fetch(
        &self,
        context: &BuildContext,
        job: &Job,
        folder: &Path,
    ) -> Result<(), Error> {
        let (url, prefix) = (self.variable("URL").unwrap_or(self.url.into()), self.prefix);
        tools::require(
            &format!("fetch {url}"),
            [Tool::program("curl"), Tool::program("tar"), self.unpacker],
        )?;
        context.progress.step(&format!("fetching {url}"));
        let file = folder.join(".download");
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", "--connect-timeout", "30"]);
        // A server that stalls for a minute is given up.
        curl.args(["--speed-time", "60", "--speed-limit", "1", "--url", &url, "--output"])
            .arg(&file);
        job.run(&mut curl).map_err(|error| {
            error.about(format!("cannot fetch {url} ({prefix}_URL can name a mirror)"))
        })?;
        let (found, wanted) = (checksum_of(context, &file)?, self.checksum()?);
        if found != wanted {
            return Err(failure(format!(
                "{url} has the SHA-256 checksum {found}, not {wanted}; if it is the file that you want, set {prefix}_SHA256"
            )));
        }
        unpack(context, job, &file, folder)?;
        std::fs::remove_file(&file).map_err(files::cannot("remove", &file))
    }
}

fn checksum_of(context: &BuildContext, path: &Path) -> Result<String, Error> {
    let mut file = File::open(path).map_err(files::cannot("read", path))?;
    let (mut hash, mut bytes) = (Sha256::new(), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut bytes).map_err(files::cannot("read", path))? {
        context.progress.check_cancelled()?;
        hash.update(&bytes[..count]);
    }
    Ok(hex(&hash.finalize()))
}

fn unpack(context: &BuildContext, job: &Job, tarball: &Path, folder: &Path) -> Result<(), Error> {
    context.progress.step("unpacking the source");
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "--no-same-owner", "-xf"]).arg(tarball).arg("-C").arg(folder);
    job.run(&mut tar).map(drop)
}

impl BuildContext<'_> {
    /// The source tree of Linux.
    pub(crate) fn linux_source(&self) -> Result<PathBuf, Error> {
        const NAME: &str = "linux-source-6.12";
        let package = if LINUX.is_overridden() { None } else { self.package(NAME, &[NAME])? };
        let Some(package) = package else {
            let name = Cache::name_from_checksum("linux", &LINUX.checksum()?);
            return self.entry(&name, |job, folder| LINUX.fetch(self, job, folder));
        };
        let tarball = package.join(format!("usr/src/{NAME}.tar.xz"));
        let name = Cache::name_from_checksum("linux", &checksum_of(self, &tarball)?);
        self.entry(&name, |job, folder| unpack(self, job, &tarball, folder))
    }
}

//! Downloads the distribution's packages and unpacks them into the cache, without being root.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use tandem_spec::{Error, ErrorKind};

use crate::cache::PACKAGES;
use crate::context::{BuildContext, Job};
use crate::files::{self, failure};
use crate::tools::Tool;

impl BuildContext<'_> {
    /// The first of `candidates` that apt knows, unpacked as the entry `name` and not installed. For
    /// a kernel's metapackage, that is the package behind it. `None` if there is no apt or no such package.
    pub fn package(&self, name: &str, candidates: &[&str]) -> Result<Option<PathBuf>, Error> {
        let name = format!("{PACKAGES}/{name}");
        let folder = self.cache.path().join(&name);
        if folder.exists() {
            return Ok(Some(folder));
        }
        if !has_apt() {
            return Ok(None);
        }
        let mut is_known = false;
        let entry = self.entry(&name, |job, folder| {
            let mut apt = Apt::new(job, folder)?;
            self.progress.step(&format!("asking apt for {}", candidates[0]));
            // The system's lists may be missing or stale, and only root can renew those.
            if apt.download(candidates, &mut is_known).is_err() {
                self.progress.check_cancelled()?;
                apt.fetch_own_lists()?;
                apt.download(candidates, &mut is_known)?;
            }
            apt.unpack_into(folder)
        });
        match entry {
            Err(error) if error.kind() == ErrorKind::Build && !is_known => Ok(None),
            entry => entry.map(Some),
        }
    }

    /// `packages` from the backports of the Debian release `codename`, unpacked as the entry `name`
    /// and not installed. They come from the mirror that apt uses; `None` if it has none for that release.
    pub fn backports(
        &self,
        name: &str,
        codename: &str,
        packages: &[&str],
    ) -> Result<Option<PathBuf>, Error> {
        let name = format!("{PACKAGES}/{name}");
        let folder = self.cache.path().join(&name);
        if folder.exists() {
            return Ok(Some(folder));
        }
        let release = files::read_text("/etc/os-release".as_ref()).unwrap_or_default();
        if !has_apt() || !release.lines().any(|it| it == format!("VERSION_CODENAME={codename}")) {
            return Ok(None);
        }
        let entry = self.entry(&name, |job, folder| {
            let mut apt = Apt::new(job, folder)?;
            self.progress
                .step(&format!("asking apt for {} from {codename}-backports", packages[0]));
            apt.use_backports(codename)?;
            apt.fetch_own_lists()?;
            job.run(apt.command("apt-get").arg("download").args(packages))?;
            apt.unpack_into(folder)
        });
        entry.map(Some)
    }
}

fn has_apt() -> bool {
    ["apt-get", "apt-cache", "dpkg-deb"].iter().all(|&it| Tool::program(it).is_installed())
}

struct Apt<'a> {
    job: &'a Job<'a>,
    /// For the downloads, and for lists of our own.
    folder: PathBuf,
    options: Vec<String>,
}

impl<'a> Apt<'a> {
    fn new(job: &'a Job<'a>, entry: &Path) -> Result<Self, Error> {
        let folder = entry.join(".download");
        files::make_folder(&folder.join("lists/partial"))?;
        Ok(Self { job, folder, options: Vec::new() })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env("LC_ALL", "C").args(&self.options);
        command
    }

    fn fetch_own_lists(&mut self) -> Result<(), Error> {
        let folder = self.folder.display();
        self.options.push(format!("-oDir::State::Lists={folder}/lists"));
        self.options.push(format!("-oDir::Cache={folder}"));
        self.job.run(self.command("apt-get").arg("update")).map(drop)
    }

    /// Makes the backports on the mirrors of `codename` the only sources.
    fn use_backports(&mut self, codename: &str) -> Result<(), Error> {
        let mut targets = self.command("apt-get");
        targets.args(["indextargets", "--no-release-info", "--format"]);
        targets.arg(format!("deb $(REPO_URI) {codename}-backports main"));
        let lines = self.job.run(targets.arg(format!("Release: {codename}")))?;
        let lines = BTreeSet::from_iter(lines.lines().filter(|it| it.starts_with("deb ")));
        let list = self.folder.join("sources.list");
        files::write(&list, Vec::from_iter(lines).join("\n"))?;
        self.options.push(format!("-oDir::Etc::SourceList={}", list.display()));
        self.options.push("-oDir::Etc::SourceParts=/dev/null".into());
        Ok(())
    }

    fn unpack_into(self, entry: &Path) -> Result<(), Error> {
        for file in files::below(&self.folder).filter(|it| it.extension() == Some("deb".as_ref())) {
            self.job.run(Command::new("dpkg-deb").arg("-x").arg(file).arg(entry))?;
        }
        files::remove_folder(&self.folder)
    }

    fn download(&self, candidates: &[&str], is_known: &mut bool) -> Result<(), Error> {
        let resolve = |name: &&str| {
            let mut show = self.command("apt-cache");
            let record = self.job.run(show.args(["show", "--no-all-versions", name])).ok()?;
            let field = |key| record.lines().find_map(|line| line.strip_prefix(key));
            // Without this field, it is a name that other packages only mention.
            field("Filename: ")?;
            let image = field("Depends: ").filter(|it| it.starts_with("linux-image-"));
            Some(image.and_then(|it| it.split([' ', ',']).next()).unwrap_or(name).to_owned())
        };
        let package = candidates.iter().find_map(resolve);
        *is_known = package.is_some();
        let package = package.ok_or_else(|| failure("apt knows no such package"))?;
        self.job.run(self.command("apt-get").args(["download", &package])).map(drop)
    }
}

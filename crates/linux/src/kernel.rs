//! Which kernel to build, its name in the cache, and the order of its build's steps.

use std::path::{Path, PathBuf};
use std::process::Command;

use tandem_spec::Error;

use crate::cache::{ABOUT, Cache};
use crate::compression::Compression;
use crate::config::Settings;
use crate::context::{BuildContext, replace};
use crate::embedded;
use crate::files::{self, cannot, failure};
use crate::kbuild::{Objects, assignment, check_for_make};
use crate::sources::LINUX;
use crate::tools::{self, Tool};

const IMAGE: &str = "bzImage";

/// Which kernel to build. The default is the guest that Tandem uses when none is named.
#[derive(Clone, Debug, Default)]
pub struct KernelBuild {
    /// With sanitizers, lockdep, KUnit and debug information.
    pub is_debug: bool,
    /// With KVM and all else that the emulated host needs.
    pub is_host: bool,
    /// A source tree of the user's own.
    pub tree: Option<PathBuf>,
    /// Configuration files, of which the later wins.
    pub fragments: Vec<PathBuf>,
    /// That of the bzImage.
    pub compression: Compression,
}

/// A build whose inputs have been read.
struct Recipe<'a> {
    build: &'a KernelBuild,
    own_tree: Option<PathBuf>,
    settings: Settings,
    /// Those that the result must have. Of ours, that is only what is turned on: a user's setting
    /// may need an option that ours turn off.
    required: Settings,
    /// The name of the finished guest in the cache.
    name: String,
}

impl KernelBuild {
    /// Whether [`Self::build`] would return at once.
    pub fn is_cached(&self, context: &BuildContext) -> Result<bool, Error> {
        Ok(self.tree.is_none() && context.cache.path().join(self.recipe()?.name).exists())
    }

    /// Returns the bzImage, and builds it first unless the cache has it.
    pub fn build(&self, context: &BuildContext) -> Result<PathBuf, Error> {
        let recipe = self.recipe()?;
        let guest = context.cache.path().join(&recipe.name);
        // Only make can tell whether a tree of the user's own has changed.
        recipe.make_unless(context, || self.tree.is_none() && guest.exists())?;
        Ok(guest.join(IMAGE))
    }

    /// Builds the modules in `folder` for this kernel. Returns them, and the compiler's warnings.
    pub fn build_modules(
        &self,
        context: &BuildContext,
        folder: &Path,
    ) -> Result<(Vec<PathBuf>, String), Error> {
        let folder = folder.canonicalize().map_err(cannot("build the modules in", folder))?;
        check_for_make(&folder)?;
        if !["Kbuild", "Makefile"].iter().any(|name| folder.join(name).exists()) {
            let folder = folder.display();
            return Err(failure(format!(
                "{folder} has no file Kbuild; for my.c, its one line is: obj-m := my.o"
            )));
        }
        let recipe = self.recipe()?;
        let guest = context.cache.path().join(&recipe.name);
        let has_objects = || guest.join("build/source/Kbuild").exists();
        recipe.make_unless(context, || self.tree.is_none() && has_objects())?;
        tools::require("build a module", [tools::GCC, tools::MAKE])?;

        let job = context.begin(&Cache::name("module", [folder.as_os_str().as_encoded_bytes()]))?;
        let mut make = tools::make(&guest.join("build"));
        make.args(["-s", "modules"]).arg(assignment("M=", &folder));
        make.arg(assignment("KBUILD_EXTRA_SYMBOLS=", &guest.join("Module.symvers")));
        let mut flags = assignment("KCFLAGS=-I", &guest.join("include"));
        flags.extend([" ".into(), std::env::var_os("KCFLAGS").unwrap_or_default()]);
        let warnings = job.run(make.arg(flags))?;
        let built = files::read_text(&folder.join("modules.order"))?;
        let built = Vec::from_iter(built.lines().map(|it| folder.join(it).with_extension("ko")));
        if built.is_empty() {
            return Err(failure(format!(
                "the Kbuild file in {} names no module in obj-m",
                folder.display()
            )));
        }
        Ok((built, warnings))
    }

    fn recipe(&self) -> Result<Recipe<'_>, Error> {
        let own_tree = self.tree.as_ref().map(|tree| match tree.canonicalize() {
            Ok(tree) if tree.join("Kbuild").is_file() && tree.join("Kconfig").is_file() => Ok(tree),
            _ => Err(failure(format!("{} is not a Linux source tree", tree.display()))),
        });
        let own_tree = own_tree.transpose()?;
        let (mut settings, mut required) = (Settings::default(), Settings::default());
        settings.add(embedded::config("guest")).map_err(failure)?;
        for (name, is_wanted) in [("debug", self.is_debug), ("host", self.is_host)] {
            if is_wanted {
                required.add(embedded::config(name)).map_err(failure)?;
            }
        }
        for path in &self.fragments {
            let added = required.add(&files::read_text(path)?);
            added.map_err(|why| failure(format!("{}:{why}", path.display())))?;
        }
        settings.0.extend(required.0.clone());
        required.0.extend(settings.0.clone().into_iter().filter(|(_, value)| value.is_some()));

        // The name needs no tool to compute, so a guest that is built boots without any.
        let source =
            own_tree.as_ref().map_or_else(|| LINUX.checksum(), |it| Ok(format!("{it:?}")))?;
        let inputs = format!("{source} {:?} {}", self.compression, settings.text());
        let mut all = vec![inputs.as_bytes()];
        embedded::fingerprint().for_each(|input| all.push(input));
        Ok(Recipe { build: self, own_tree, settings, required, name: Cache::name("guest", all) })
    }
}

impl Recipe<'_> {
    fn make_unless(&self, context: &BuildContext, is_done: impl Fn() -> bool) -> Result<(), Error> {
        if is_done() {
            return Ok(());
        }
        let _guest = context.begin(&self.name)?;
        // Whoever held the lock may have built it.
        if is_done() {
            return Ok(());
        }
        check_for_make(context.cache.path())
            .map_err(|error| error.followed_by("; TANDEM_CACHE can name another folder"))?;
        let compressor = match self.build.compression {
            Compression::Xz => tools::XZ,
            other => Tool::program(other.name()),
        };
        let unpacker = self.own_tree.is_none().then_some(LINUX.unpacker);
        tools::require(
            "build Linux",
            tools::FOR_KERNEL.into_iter().chain([compressor]).chain(unpacker),
        )?;
        // It is fetched now, so that a failure comes before the long part.
        context.busybox()?;
        let tree = self.own_tree.clone().map_or_else(|| context.linux_source(), Ok)?;
        check_for_make(&tree)?;

        let compiler =
            Command::new("gcc").arg("--version").output().map_err(cannot("run", "gcc".as_ref()))?;
        let text = self.settings.text();
        let name = Cache::name(
            "kernel",
            [tree.as_os_str().as_encoded_bytes(), &compiler.stdout, text.as_bytes()],
        );
        let (job, folder) = (context.begin(&name)?, context.cache.path().join(&name));
        let objects = Objects { context, job, tree, folder };
        objects.configure(&self.settings, &self.required)?;
        objects.compile()?;
        let release = objects.link(self.build.compression)?;
        replace(&context.cache.path().join(&self.name), |guest| {
            for file in
                ["arch/x86/boot/bzImage", "vmlinux", "initramfs.cpio", "tandem/Module.symvers"]
            {
                files::copy_into(&objects.folder.join(file), guest)?;
            }
            let headers = embedded::files_in("linux")
                .into_iter()
                .filter(|it| it.0.ends_with("tandem_mbox.h"));
            embedded::extract(&["include"], &guest.join("include"))?;
            for (name, text) in headers {
                files::write(&guest.join("include").join(name), text)?;
            }
            files::write(&guest.join(ABOUT), self.describe(&release))?;
            std::os::unix::fs::symlink(format!("../{name}"), guest.join("build"))
                .map_err(cannot("write", guest))
        })
    }

    fn describe(&self, release: &str) -> String {
        let role = if self.build.is_host { "the emulated host" } else { "a guest" };
        let mut about = format!("{role}: Linux {release}, {}", self.build.compression.name());
        let inputs = self.own_tree.iter().chain(&self.build.fragments);
        about.extend(inputs.map(|path| format!(", {}", path.display())));
        about
    }
}

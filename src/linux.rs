//! Tandem's own Linux, built on demand.

use std::path::{Path, PathBuf};

use tandem_linux::distribution::InstalledKernel;
use tandem_linux::{BuildContext, KernelBuild, Progress, Silent};
use tandem_spec::{Error, GuestSpec};

/// Builds Tandem's Linux guest and modules for it, as `tandem guest` does.
///
/// ```no_run
/// use tandem::{Guest, Linux, Share};
///
/// let linux = Linux::new().debug(true);
/// linux.build_modules("driver")?;
/// let guest = Guest::builder(linux.build()?).share(Share::new("driver")).start()?;
/// # Ok::<(), tandem::Error>(())
/// ```
///
/// The first build takes minutes, and prints nothing. Its result is kept in `$TANDEM_CACHE`, or else
/// in `~/.cache/tandem`. Threads and processes that ask for the same kernel share one build.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Linux(KernelBuild);

impl Linux {
    /// The guest that [`Guest::linux`](crate::Guest::linux) boots.
    pub fn new() -> Self {
        Self::default()
    }

    /// With KASAN, UBSAN, lockdep, kmemleak, KUnit and debug information.
    pub fn debug(mut self, is_debug: bool) -> Self {
        self.0.is_debug = is_debug;
        self
    }

    /// From a clean source tree of your own. Nothing is written to it.
    pub fn tree(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.tree = Some(folder.into());
        self
    }

    /// Adds a file of kernel settings, which win over Tandem's and over those of earlier calls.
    pub fn config(mut self, file: impl Into<PathBuf>) -> Self {
        self.0.fragments.push(file.into());
        self
    }

    /// Returns the path of the bzImage.
    pub fn build(&self) -> Result<PathBuf, Error> {
        self.0.build(&BuildContext::new(&Silent)?)
    }

    /// Builds the modules that the `Kbuild` file in `folder` names, and returns their paths.
    pub fn build_modules(&self, folder: impl AsRef<Path>) -> Result<Vec<PathBuf>, Error> {
        Ok(self.0.build_modules(&BuildContext::new(&Silent)?, folder.as_ref())?.0)
    }
}

fn distribution_kernel(guest: &GuestSpec) -> Option<InstalledKernel> {
    InstalledKernel::of_distribution(guest.kernel.as_ref().filter(|_| guest.initrd.is_none())?)
}

pub(crate) fn is_incomplete(guest: &GuestSpec) -> bool {
    guest.kernel.is_none() || distribution_kernel(guest).is_some()
}

/// Gives a guest without a kernel ours, and a distribution's kernel our initramfs.
pub(crate) fn complete(guest: &mut GuestSpec, progress: &dyn Progress) -> Result<(), Error> {
    if let Some(kernel) = distribution_kernel(guest) {
        guest.initrd = Some(kernel.guest_initramfs(&BuildContext::new(progress)?)?);
    } else if guest.kernel.is_none() {
        let (usual, context) = (KernelBuild::default(), BuildContext::new(progress)?);
        let is_emulated =
            || tandem_machine::virtualization() == Ok(tandem_machine::Virtualization::Emulated);
        if !usual.is_cached(&context)? && is_emulated() {
            return Err(Error::config(
                "Tandem's Linux is not built yet, which would take hours in an emulated host; run `tandem guest build` outside first",
            ));
        }
        guest.kernel = Some(usual.build(&context)?);
    }
    Ok(())
}

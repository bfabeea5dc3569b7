//! The kernel under test, and the files that were built with ours.

use std::sync::LazyLock;

use tandem::{Builder, Vm};

use crate::support::prepared;
use crate::support::process::{Finished, tandem};

/// A file beside our bzImage.
pub fn built(name: &str) -> String {
    prepared("GUEST").replace("bzImage", name)
}

/// Our kernel holds its initramfs. `scripts/test --hosts` names another kernel, and its initrd.
static KERNEL: LazyLock<(String, Option<String>)> =
    LazyLock::new(|| (prepared("GUEST"), std::env::var("TANDEM_GUEST_INITRD").ok()));

/// The options that name the kernel under test.
pub fn kernel_options() -> Vec<&'static str> {
    let (kernel, initrd) = &*KERNEL;
    let initrd = initrd.iter().flat_map(|it| ["--initrd", it]);
    ["--kernel", kernel].into_iter().chain(initrd).collect()
}

/// A guest with the kernel under test.
pub fn linux() -> Builder {
    let (kernel, initrd) = &*KERNEL;
    initrd.iter().fold(Vm::builder(kernel), Builder::initrd)
}

/// Runs `tandem` with the kernel under test, which is named after the `arguments`.
pub fn tandem_with_linux(arguments: &[&str]) -> Finished {
    tandem(&[arguments, &kernel_options()].concat())
}

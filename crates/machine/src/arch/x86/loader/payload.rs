//! What goes into RAM beside a kernel, under any boot protocol.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use tandem_spec::{Error, GuestSpec, Size};

use super::image::Image;
use crate::arch::x86::layout::MIB;
use crate::input::Input;

/// The files that go into RAM beside the kernel, and what tells the kernel about them.
#[derive(Default)]
pub(super) struct Payload {
    pub(super) files: Vec<(Input, u64)>,
    /// The start of the initrd, which Tandem has made, and its address.
    pub(super) archive: (Vec<u8>, u64),
    /// The whole command line, including Tandem's defaults, without a terminating NUL.
    pub(super) cmdline: Vec<u8>,
    /// The structure to write at `Places::boot_info`.
    pub(super) info: Vec<u8>,
}

/// Builds the command line. Tandem's parameters come first, so that the user's override them and
/// anything after a `--` stays last.
pub(super) fn cmdline(ours: &[u8], spec: &GuestSpec, limit: usize) -> Result<Vec<u8>, Error> {
    let words = spec.cmdline.iter().map(AsRef::as_ref).skip_while(|it: &&OsStr| it.is_empty());
    let added = &Vec::from_iter(words.map(OsStr::as_bytes)).join(&b' ')[..];
    if added.contains(&0) {
        return Err(Error::config("the kernel command line holds a NUL byte"));
    }
    let separator: &[u8] = if added.is_empty() { b"" } else { b" " };
    let whole = [ours, separator, added].concat();
    if whole.len() > limit {
        let (length, ours) = (whole.len(), whole.len() - added.len());
        return Err(Error::config(format!(
            "the kernel command line is too long: {length} bytes with Tandem's own {ours}, and \
             this kernel takes {limit}"
        )));
    }
    Ok(whole)
}

/// Checks that the kernel and the `files` after it fit in `memory` bytes of RAM.
pub(super) fn check_fit(image: &Image, files: Range<u64>, memory: u64) -> Result<(), Error> {
    let (end, files) = (files.end, files.end - files.start);
    if end <= memory {
        return Ok(());
    }
    // Linux unpacks its initrd into at most half of the memory, and needs some for itself.
    let enough = end.div_ceil(MIB) + if image.is_linux { 3 * files.div_ceil(MIB) + 48 } else { 0 };
    let what = if files > 0 { "the kernel and the initrd do" } else { "the kernel does" };
    Err(Error::config(format!(
        "{what} not fit in {} of memory; give the guest at least {enough} MiB (--memory {enough}M)",
        Size(memory)
    )))
}

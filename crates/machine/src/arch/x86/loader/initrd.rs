//! The initrd and the command line of a kernel that boots by Linux's protocol or by PVH.

use std::ops::Range;

use tandem_spec::{Error, GuestSpec};

use super::image::Image;
use super::payload::{Payload, check_fit, cmdline};
use super::remote::firmware_archive;
use crate::arch::x86::layout::{self, MIB, PAGE};
use crate::arch::x86::places::Places;
use crate::input::Input;

/// With these, a panic reboots at once and marks that reset as warm: see `board::detect_panic_reset`.
const DEFAULT_CMDLINE: &[u8] = b"console=ttyS0 panic=-1 reboot=panic_warm";

/// `info` makes the boot information from the range that the initrd gets.
pub(super) fn with_initrd(
    spec: &GuestSpec,
    image: &Image,
    places: &Places,
    info: impl FnOnce(Range<u64>) -> Vec<u8>,
) -> Result<Payload, Error> {
    let initrd = spec.initrd.as_ref().map(|path| spec.initrd_folder.join(path));
    let initrd = initrd.map(|path| Input::open("initrd", &path)).transpose()?;
    // The guest's init reads these parameters to learn what to set up.
    let mut ours = DEFAULT_CMDLINE.to_vec();
    if image.has_agent(spec) {
        ours.extend(b" tandem_agent=2");
    }
    if spec.quiet_boot && image.has_agent(spec) {
        ours.extend(b" quiet tandem_quiet_boot=1");
    }
    if !spec.share.is_empty() {
        ours.extend(format!(" tandem_shares={}", spec.share.len()).bytes());
    }
    if spec.rootfs.is_some() {
        ours.extend(b" tandem_rootfs=1");
    }
    if !spec.remoteproc.is_empty() {
        ours.extend(format!(" tandem_remotes={}", spec.remoteproc.len()).bytes());
    }
    let cmdline = cmdline(&ours, spec, image.cmdline_limit)?;
    // Linux unpacks one archive after another, so the user's files win.
    let archive = firmware_archive(spec)?;
    let (floor, before) = (places.free_from(), archive.len() as u64);
    let range = place_initrd(image, floor, before, initrd.as_ref(), spec.memory_bytes())?;
    let files = Vec::from_iter(initrd.map(|initrd| (initrd, range.start + before)));
    Ok(Payload { files, archive: (archive, range.start), cmdline, info: info(range) })
}

/// Places `before` bytes and then the initrd as high as possible. Also checks that the kernel fits.
fn place_initrd(
    image: &Image,
    floor: u64,
    before: u64,
    initrd: Option<&Input>,
    memory: u64,
) -> Result<Range<u64>, Error> {
    let size = before + initrd.map_or(0, |initrd| initrd.size);
    let ceiling = image.initrd_limit.min(layout::HOLE.start) / PAGE * PAGE;
    if let Some(initrd) = initrd.filter(|_| floor + size > ceiling) {
        let room = ceiling.saturating_sub(floor) / MIB;
        return Err(initrd.refuse(format!("it is too large; this kernel takes at most {room} MiB")));
    }
    check_fit(image, floor..floor + size, memory)?;
    let start = if size == 0 { 0 } else { (ceiling.min(memory) - size) / PAGE * PAGE };
    Ok(start..start + size)
}

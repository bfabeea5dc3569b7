//! Puts a kernel, its initrd and its command line into fresh RAM.

mod bzimage;
mod elf;
mod handover;
mod multiboot;
mod sniff;

use std::ops::Range;
use std::os::unix::fs::FileExt;

use linux_loader::bootparam::setup_header;
pub(crate) use multiboot::module_files;
use tandem_link::Size;

use super::layout::{self, MIB, PAGE};
use super::registers::Entry;
use super::{Guest, put};
use crate::input::Input;
use crate::{Config, Error, memory};

/// A panic reboots at once, and marks that reset as warm: see `board::refine`.
const DEFAULT_CMDLINE: &[u8] = b"console=ttyS0 panic=-1 reboot=panic_warm";
/// Linux's limit, and ours for a kernel that states none.
const USUAL_CMDLINE_LIMIT: usize = 2047;

/// A Multiboot header may be this far into the file.
const HEAD: usize = 8192;

/// A part of the file, and where it goes.
struct Segment {
    offset: u64,
    size: u64,
    address: u64,
}

/// How the kernel learns about the machine.
enum Protocol {
    /// The zero page, around this header.
    Linux(setup_header),
    Pvh,
    Multiboot,
}

/// What a kernel file asks for.
struct Image {
    segments: Vec<Segment>,
    /// The kernel uses memory up to here before it reads the memory map.
    end: u64,
    entry: Entry,
    protocol: Protocol,
    is_linux: bool,
    cmdline_limit: usize,
    /// The initrd must end at or below this.
    initrd_limit: u64,
}

impl Image {
    /// The first page that a file may take.
    fn free_from(&self) -> u64 {
        self.end.max(MIB).next_multiple_of(PAGE)
    }

    /// Finds the format from the content.
    fn read(kernel: &Input) -> Result<Self, Error> {
        let mut head = vec![0; usize::try_from(kernel.size).map_or(HEAD, |size| size.min(HEAD))];
        kernel.file.read_exact_at(&mut head, 0).map_err(|error| kernel.refuse(error))?;
        let image = if bzimage::is_bzimage(&head) && !elf::is_elf(&head) {
            bzimage::read(&head, kernel.size)
        } else if let Some(flat) =
            multiboot::Header::find(&head).and_then(|it| it.flat_image(kernel.size))
        {
            flat
        } else if elf::is_elf(&head) {
            elf::read(&kernel.file, kernel.size, &head)
        } else {
            Err(sniff::describe(&head))
        };
        image.map_err(|problem| kernel.refuse(problem))
    }
}

/// The files that go into RAM beside the kernel, and what tells the kernel about them.
struct Payload {
    files: Vec<(Input, u64)>,
    /// With its defaults, without a NUL.
    cmdline: Vec<u8>,
    /// For `layout::BOOT_INFO`.
    info: Vec<u8>,
}

pub(super) fn load(config: &Config) -> Result<Guest, Error> {
    let kernel = Input::open("kernel", &config.kernel)?;
    let image = Image::read(&kernel)?;
    if image.end > layout::HOLE.start {
        return Err(kernel.refuse("it asks to be loaded above 3 GiB, where there is no RAM"));
    }
    let Payload { files, cmdline, info } = match image.protocol {
        Protocol::Linux(header) => {
            with_initrd(config, &image, |map, initrd| handover::zero_page(header, map, initrd))
        }
        Protocol::Pvh => with_initrd(config, &image, handover::start_info),
        Protocol::Multiboot => multiboot::payload(config, &image),
    }?;

    let ram = memory::allocate(layout::ram(config.memory))?;
    for Segment { offset, size, address } in &image.segments {
        kernel.copy(*offset, *size, &ram, *address)?;
    }
    for (file, address) in &files {
        file.copy(0, file.size, &ram, *address)?;
    }
    put(&ram, layout::CMDLINE, &cmdline)?;
    put(&ram, layout::BOOT_INFO, &info)?;
    let cpus = u8::try_from(config.cpus).map_err(|error| Error::Config(error.to_string()))?;
    Ok(Guest { ram, is_linux: image.is_linux, memory: config.memory, cpus, entry: image.entry })
}

fn with_initrd(
    config: &Config,
    image: &Image,
    info: impl FnOnce(&[(u64, u64, u32)], Range<u64>) -> Vec<u8>,
) -> Result<Payload, Error> {
    let initrd = config.initrd.as_ref().map(|path| Input::open("initrd", path)).transpose()?;
    let ours = [DEFAULT_CMDLINE, config.init_arguments(image.is_linux).as_bytes()].concat();
    let cmdline = cmdline(&ours, &config.cmdline, image.cmdline_limit)?;
    let range = place_initrd(image, initrd.as_ref(), config.memory)?;
    let files = Vec::from_iter(initrd.map(|initrd| (initrd, range.start)));
    Ok(Payload { files, cmdline, info: info(&layout::memory_map(config.memory), range) })
}

/// Ours come first: the user's then win, and what follows a `--` stays last.
fn cmdline(ours: &[u8], added: &[u8], limit: usize) -> Result<Vec<u8>, Error> {
    if added.contains(&0) {
        return Err(Error::Config("the kernel command line holds a NUL byte".into()));
    }
    let separator: &[u8] = if added.is_empty() { b"" } else { b" " };
    let whole = [ours, separator, added].concat();
    if whole.len() > limit {
        let (length, ours) = (whole.len(), whole.len() - added.len());
        return Err(Error::Config(format!(
            "the kernel command line is too long: {length} bytes with Tandem's own {ours}, and \
             this kernel takes {limit}"
        )));
    }
    Ok(whole)
}

/// As high as it may be; empty without an initrd. Also checks that the kernel fits.
fn place_initrd(image: &Image, initrd: Option<&Input>, memory: u64) -> Result<Range<u64>, Error> {
    let size = initrd.map_or(0, |initrd| initrd.size);
    let floor = image.free_from();
    let ceiling = image.initrd_limit.min(layout::HOLE.start) / PAGE * PAGE;
    if let Some(initrd) = initrd.filter(|_| floor + size > ceiling) {
        let room = ceiling.saturating_sub(floor) / MIB;
        return Err(initrd.refuse(format!("it is too large; this kernel takes at most {room} MiB")));
    }
    check_fit(image, floor + size, memory)?;
    let start = if size == 0 { 0 } else { (ceiling.min(memory) - size) / PAGE * PAGE };
    Ok(start..start + size)
}

/// For a kernel and the files after it, which end at `end`.
fn check_fit(image: &Image, end: u64, memory: u64) -> Result<(), Error> {
    if end <= memory {
        return Ok(());
    }
    let files = end - image.free_from();
    // Linux unpacks its initrd into at most half of the memory, and needs some for itself.
    let enough = end.div_ceil(MIB) + if image.is_linux { 3 * files.div_ceil(MIB) + 48 } else { 0 };
    let what = if files > 0 { "the kernel and the initrd do" } else { "the kernel does" };
    Err(Error::Config(format!(
        "{what} not fit in {} of memory; give the guest at least {enough} MiB (--memory {enough}M)",
        Size(memory)
    )))
}

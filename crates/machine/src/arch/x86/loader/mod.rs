//! Puts a kernel, its initrd and its command line into fresh RAM.

mod bzimage;
mod elf;
mod handover;
mod multiboot;
mod remote;
mod sniff;

use std::ffi::OsStr;
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use linux_loader::bootparam::setup_header;
use linux_loader::loader::{BzImage, KernelLoader};
pub(crate) use multiboot::module_files;
pub(crate) use remote::firmware_archive;
use tandem_devices::mailbox::RemoteEntry;
use tandem_devices::ram::Ram;
use tandem_link::SharedMemory;
use tandem_spec::{Error, ErrorKind, GuestSpec, Size};
use vm_memory::GuestAddress;

use super::entry::Entry;
use super::layout::{self, MIB, PAGE, put};
use super::places::Places;
use crate::input::Input;
use crate::memory;

/// With these, a panic reboots at once and marks that reset as warm: see `board::refine`.
const DEFAULT_CMDLINE: &[u8] = b"console=ttyS0 panic=-1 reboot=panic_warm";
/// Linux's limit on the command line. It also applies to a kernel that states no limit.
const USUAL_CMDLINE_LIMIT: usize = 2047;

/// How much of the file is read to find its format. A Multiboot header may be this far in.
const HEAD: usize = 8192;

/// A part of the file, and where it goes.
struct Segment {
    offset: u64,
    size: u64,
    address: u64,
}

/// How the file gets into RAM.
enum Content {
    /// linux-loader loads it at this address.
    BzImage(u64),
    /// linux-loader has no Multiboot loader, and its ELF loader takes neither a 32-bit file nor an
    /// entry point that is a virtual address. So these are copied here.
    Segments(Vec<Segment>),
}

/// How the kernel learns about the machine.
enum Protocol {
    /// Linux's boot protocol: a zero page that contains this header.
    Linux(setup_header),
    Pvh,
    Multiboot,
}

/// What a kernel file asks for.
struct Image {
    content: Content,
    /// The memory that the kernel uses before it reads the memory map.
    ranges: Vec<Range<u64>>,
    entry: Entry,
    protocol: Protocol,
    is_linux: bool,
    cmdline_limit: usize,
    /// The initrd must end at or below this.
    initrd_limit: u64,
}

impl Image {
    fn has_agent(&self, spec: &GuestSpec) -> bool {
        self.is_linux && spec.wants_agent()
    }

    /// Detects the kernel's format from its content, and parses its headers.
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
#[derive(Default)]
struct Payload {
    files: Vec<(Input, u64)>,
    /// The start of the initrd, which Tandem has made, and its address.
    archive: (Vec<u8>, u64),
    /// The whole command line, including Tandem's defaults, without a terminating NUL.
    cmdline: Vec<u8>,
    /// The structure to write at [`Places::boot_info`].
    info: Vec<u8>,
}

/// Where a kernel comes from.
enum Source {
    File(Input, Content),
    /// A remote processor's RAM, into which its host has loaded it.
    Loaded(Arc<SharedMemory>),
}

/// A kernel that has been checked, with the files that go into RAM beside it. It needs no KVM.
pub(crate) struct Kernel {
    source: Source,
    entry: Entry,
    payload: Payload,
    pub(crate) is_linux: bool,
    /// Whether its command line tells it to start the agent.
    pub(crate) has_agent: bool,
    pub(super) places: Places,
    pub(super) memory: u64,
    pub(super) cpus: u8,
}

impl Kernel {
    pub(crate) fn open(spec: &GuestSpec) -> Result<Self, Error> {
        let path = spec
            .kernel
            .as_ref()
            .ok_or_else(|| Error::config("this build has no Linux of its own; name a kernel"))?;
        let file = Input::open("kernel", path)?;
        let image = Image::read(&file)?;
        if image.ranges.iter().any(|range| range.end > layout::HOLE.start) {
            return Err(file.refuse("it asks to be loaded above 3 GiB, where there is no RAM"));
        }
        if !image.is_linux && !spec.remoteproc.is_empty() {
            return Err(Error::config(
                "only Linux can load a remote processor, and this kernel is not Linux",
            ));
        }
        let places = Places::around(image.ranges.clone());
        let map = places.memory_map(spec.memory_bytes());
        let payload = match image.protocol {
            Protocol::Linux(header) => with_initrd(spec, &image, &places, |initrd| {
                handover::zero_page(header, &places, &map, initrd)
            }),
            Protocol::Pvh => with_initrd(spec, &image, &places, |initrd| {
                handover::start_info(&places, &map, initrd)
            }),
            Protocol::Multiboot => multiboot::payload(spec, path, &image, &places),
        }?;
        let cpus = u8::try_from(spec.cpu_count());
        Ok(Self {
            is_linux: image.is_linux,
            has_agent: image.has_agent(spec),
            memory: spec.memory_bytes(),
            cpus: cpus.map_err(|error| Error::from_cause(ErrorKind::Config, error))?,
            entry: image.entry,
            source: Source::File(file, image.content),
            payload,
            places,
        })
    }

    /// The firmware that is in `memory`. It gets Linux's zero page, or with 32 bits PVH's start info.
    pub(crate) fn loaded(memory: &Arc<SharedMemory>, entry: RemoteEntry) -> Self {
        let (places, size) =
            (Places::around(Vec::new()), remote::firmware_range(memory.size()).end);
        let (map, address) = (places.memory_map(size), entry.address.into());
        let (entry, info) = if entry.is_64_bit {
            (Entry::Linux64(address), handover::zero_page(Default::default(), &places, &map, 0..0))
        } else {
            (Entry::Pvh(address), handover::start_info(&places, &map, 0..0))
        };
        Self {
            source: Source::Loaded(memory.clone()),
            entry,
            // This RAM is not fresh, so even an empty command line needs its end.
            payload: Payload { cmdline: vec![0], info, ..Payload::default() },
            is_linux: false,
            has_agent: false,
            places,
            memory: size,
            cpus: 1,
        }
    }

    /// Allocates guest RAM, and loads the kernel, its files and its boot information.
    pub(crate) fn load(&self) -> Result<Ram, Error> {
        let ram = match &self.source {
            Source::File(file, content) => self.load_file(file, content)?,
            Source::Loaded(shared) => memory::share(shared)?,
        };
        for (file, address) in &self.payload.files {
            file.check_unchanged()?;
            file.copy(0, file.size, &ram, *address)?;
        }
        put(&ram, self.payload.archive.1, &self.payload.archive.0)?;
        put(&ram, self.places.cmdline(), &self.payload.cmdline)?;
        put(&ram, self.places.boot_info(), &self.payload.info)?;
        Ok(ram)
    }

    fn load_file(&self, file: &Input, content: &Content) -> Result<Ram, Error> {
        let ram = memory::allocate(layout::ram(self.memory))?;
        file.check_unchanged()?;
        match content {
            Content::BzImage(address) => {
                BzImage::load(&ram, Some(GuestAddress(*address)), &mut &file.file, None)
                    .map_err(|error| file.refuse(error))?;
            }
            Content::Segments(segments) => {
                for Segment { offset, size, address } in segments {
                    file.copy(*offset, *size, &ram, *address)?;
                }
            }
        }
        Ok(ram)
    }

    /// Writes all that [`Self::load`] puts into RAM.
    pub(super) fn fingerprint(&self, to: &mut dyn io::Write) -> io::Result<()> {
        let Payload { files, archive, cmdline, info } = &self.payload;
        writeln!(to, "{} {} {cmdline:?} {info:?} {}", self.memory, self.cpus, archive.0.len())?;
        to.write_all(&archive.0)?;
        for mut file in self.file().into_iter().chain(files.iter().map(|(input, _)| &input.file)) {
            file.rewind()?;
            let size = io::copy(&mut BufReader::with_capacity(1 << 18, file), to)?;
            writeln!(to, "{size}")?;
        }
        Ok(())
    }

    /// All the RAM that is mapped. A remote processor's memory map leaves out the part with the rings.
    pub(super) fn ram_size(&self) -> u64 {
        match &self.source {
            Source::File(..) => self.memory,
            Source::Loaded(shared) => shared.size(),
        }
    }

    pub(crate) fn file(&self) -> Option<&std::fs::File> {
        let Source::File(input, _) = &self.source else { return None };
        Some(&input.file)
    }

    pub(super) fn entry(&self) -> Entry {
        self.entry
    }
}

fn with_initrd(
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

/// Builds the command line. Tandem's parameters come first, so that the user's override them and
/// anything after a `--` stays last.
fn cmdline(ours: &[u8], spec: &GuestSpec, limit: usize) -> Result<Vec<u8>, Error> {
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

/// Checks that the kernel and the `files` after it fit in `memory` bytes of RAM.
fn check_fit(image: &Image, files: Range<u64>, memory: u64) -> Result<(), Error> {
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

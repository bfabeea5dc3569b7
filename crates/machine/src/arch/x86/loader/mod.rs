//! Puts a kernel, its initrd and its command line into fresh RAM.

mod bzimage;
mod elf;
mod handover;
mod image;
mod initrd;
mod multiboot;
mod payload;
mod remote;
mod sniff;

use std::io::{self, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use image::{Content, Image, Protocol, Segment};
use initrd::with_initrd;
use linux_loader::loader::{BzImage, KernelLoader};
pub(crate) use multiboot::module_files;
use payload::Payload;
pub(crate) use remote::firmware_archive;
use tandem_devices::mailbox::RemoteEntry;
use tandem_devices::ram::Ram;
use tandem_link::SharedMemory;
use tandem_spec::{Error, ErrorKind, GuestSpec};
use vm_memory::GuestAddress;

use super::entry::Entry;
use super::layout::{self, put};
use super::places::Places;
use crate::input::Input;
use crate::memory;

/// How much of the file is read to find its format. A Multiboot header may be this far in.
const HEAD: usize = 8192;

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
        let image = read_image(&file)?;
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

/// Detects the kernel's format from its content, and parses its headers.
fn read_image(kernel: &Input) -> Result<Image, Error> {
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

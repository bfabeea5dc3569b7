//! The symbols, source lines and unwind tables of a guest's ELF file.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use gimli::{EndianArcSlice, LittleEndian};
use object::read::elf::{ElfFile, ProgramHeader};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tandem_spec::values::printable;

use crate::paging::{AddressSpace, Mapping};

/// A larger file gives no symbols, since it is read whole.
const LARGEST_FILE: u64 = 1 << 30;
const MOST_INLINED: usize = 16;
/// The variables that are looked up by name.
const VARIABLES: [&str; 4] = ["last_fault", "LAST_FAULT", "linux_banner", "modules"];

pub(crate) type Reader = EndianArcSlice<LittleEndian>;

/// What an ELF file tells of its addresses. The default one knows nothing.
#[derive(Default)]
pub struct Image {
    /// By start: the size and the name.
    functions: BTreeMap<u64, (u64, Reader)>,
    /// By name: the address and the size.
    variables: BTreeMap<&'static str, (u64, u64)>,
    /// Each with its content.
    segments: Vec<(Mapping, Reader)>,
    resource_table: Option<u64>,
    lines: Option<addr2line::Context<Reader>>,
    pub(crate) debug_frame: Option<Reader>,
    /// With its address.
    pub(crate) eh_frame: Option<(Reader, u64)>,
    /// Source files in this folder are named without it.
    folder: PathBuf,
}

impl Image {
    /// Takes what it can from `bytes`.
    pub fn parse(bytes: Arc<[u8]>) -> Self {
        let whole = Reader::new(bytes.clone(), LittleEndian);
        match object::File::parse(&*bytes) {
            Ok(object::File::Elf32(file)) => Self::from_elf(&file, &whole),
            Ok(object::File::Elf64(file)) => Self::from_elf(&file, &whole),
            _ => Self::default(),
        }
    }

    fn from_elf<Header: object::read::elf::FileHeader>(
        file: &ElfFile<Header>,
        whole: &Reader,
    ) -> Self {
        let part = |bytes: &[u8]| {
            let start = bytes.first().and_then(|first| whole.bytes().element_offset(first));
            start.map_or_else(|| whole.range(0..0), |start| whole.range(start..start + bytes.len()))
        };
        let section = |name| {
            let section = file.section_by_name(name)?;
            let is_plain =
                section.compressed_data().ok()?.format == object::CompressionFormat::None;
            Some((part(section.data().ok().filter(|_| is_plain)?), section.address()))
        };
        let dwarf =
            gimli::Dwarf::load(|id| Ok::<_, ()>(section(id.name()).map_or(part(&[]), |it| it.0)));
        let mut image = Self {
            resource_table: section(".resource_table").map(|it| it.1),
            lines: dwarf.ok().and_then(|it| addr2line::Context::from_dwarf(it).ok()),
            debug_frame: section(".debug_frame").map(|it| it.0),
            eh_frame: section(".eh_frame"),
            ..Self::default()
        };
        for symbol in file.symbols() {
            let (name, place) =
                (symbol.name_bytes().unwrap_or_default(), (symbol.address(), symbol.size()));
            if symbol.kind() == SymbolKind::Text && symbol.size() > 0 {
                image.functions.insert(place.0, (place.1, part(name)));
            } else if let Some(name) = VARIABLES.into_iter().find(|it| it.as_bytes() == name) {
                image.variables.insert(name, place);
            }
        }
        let endian = file.endian();
        for header in file.elf_program_headers() {
            if let (object::elf::PT_LOAD, Ok(bytes)) =
                (header.p_type(endian), header.data(endian, file.data()))
            {
                let (start, physical) =
                    (header.p_vaddr(endian).into(), header.p_paddr(endian).into());
                image
                    .segments
                    .push((Mapping { start, physical, size: bytes.len() as u64 }, part(bytes)));
            }
        }
        image
    }

    /// Where the file's byte for the virtual `address` is loaded.
    pub fn physical(&self, address: u64) -> Option<u64> {
        self.segment_at(address)
            .and_then(|(mapping, _, offset)| mapping.physical.checked_add(offset))
    }

    /// The address of the section `.resource_table`.
    pub fn resource_table(&self) -> Option<u64> {
        self.resource_table
    }

    pub(crate) fn variable(&self, name: &str) -> Option<(u64, u64)> {
        self.variables.get(name).copied()
    }

    pub(crate) fn is_linux(&self) -> bool {
        self.variable("linux_banner").is_some()
    }

    /// The linker leaves the debug information of functions that it has dropped, at the address 0.
    pub(crate) fn is_loaded(&self, address: u64) -> bool {
        self.segment_at(address).is_some()
    }

    pub(crate) fn has_function_at(&self, address: u64) -> bool {
        self.symbol_at(address).is_some()
    }

    /// Whether this is the file that the guest runs. Linux patches its code, so it is known by its
    /// banner; other code is compared.
    fn is_loaded_in(&self, space: &AddressSpace) -> bool {
        let is_same = |address: u64, size: u64| {
            let mut found = vec![0; usize::try_from(size.min(1 << 16)).unwrap_or(0)];
            let expected = self.segment_at(address).and_then(|(_, bytes, offset)| {
                bytes.bytes().get(usize::try_from(offset).ok()?..)?.get(..found.len())
            });
            space.read(address, &mut found) == found.len() && expected == Some(&found)
        };
        match self.variable("linux_banner") {
            Some((address, size)) => is_same(address, size),
            None => {
                self.functions.iter().take(1024).all(|(&start, (size, _))| is_same(start, *size))
            }
        }
    }

    /// The function at `address` with its source line, and then those that it is inlined into.
    pub(crate) fn places(&self, address: u64) -> Vec<String> {
        let mut places = Vec::new();
        let lookup = self
            .lines
            .as_ref()
            .filter(|_| self.is_loaded(address))
            .and_then(|it| it.find_frames(address).skip_all_loads().ok());
        if let Some(mut frames) = lookup {
            while let (Ok(Some(frame)), ..MOST_INLINED) = (frames.next(), places.len()) {
                let function =
                    frame.function.as_ref().and_then(|it| Some(it.demangle().ok()?.into()));
                let function = function.unwrap_or_else(|| self.symbol_and_offset(address));
                places.push(match frame.location.and_then(|it| it.file.zip(it.line)) {
                    Some((file, line)) => {
                        let file =
                            Path::new(file).strip_prefix(&self.folder).unwrap_or(file.as_ref());
                        format!(
                            "{} ({}:{line})",
                            printable(&function),
                            printable(&file.to_string_lossy())
                        )
                    }
                    None => printable(&function),
                });
            }
        }
        if places.is_empty() {
            places.push(printable(&self.symbol_and_offset(address)));
        }
        places
    }

    fn symbol_and_offset(&self, address: u64) -> String {
        let Some((start, name)) = self.symbol_at(address) else { return format!("{address:#x}") };
        let name = addr2line::demangle_auto(String::from_utf8_lossy(name.bytes()), None);
        format!("{name}+{:#x}", address - start)
    }

    fn symbol_at(&self, address: u64) -> Option<(u64, &Reader)> {
        let (&start, (size, name)) = self.functions.range(..=address).next_back()?;
        (address - start < *size).then_some((start, name))
    }

    fn segment_at(&self, address: u64) -> Option<(&Mapping, &Reader, u64)> {
        self.segments.iter().find_map(|(mapping, bytes)| {
            let offset = address.checked_sub(mapping.start).filter(|&it| it < mapping.size)?;
            Some((mapping, bytes, offset))
        })
    }
}

fn version(file: &File) -> Option<SystemTime> {
    file.metadata().ok()?.modified().ok()
}

/// An [`Image`] that is read at its first use.
pub struct LazyImage {
    file: Option<File>,
    /// If Tandem has loaded this very file, the time of its last change before that.
    loaded_version: Option<SystemTime>,
    folder: PathBuf,
    /// The file's image, and one that knows nothing.
    images: Mutex<Option<[Image; 2]>>,
}

impl LazyImage {
    /// Unless it `is_certain` that the guest runs `file`, that is checked at each use.
    pub fn new(file: Option<File>, is_certain: bool) -> Self {
        let folder = std::env::current_dir().unwrap_or_default();
        let loaded_version = file.as_ref().filter(|_| is_certain).and_then(version);
        Self { file, loaded_version, folder, images: Mutex::new(None) }
    }

    /// This reads only the file's start.
    pub fn is_elf(&self) -> bool {
        self.starts_with(b"\x7fELF")
    }

    /// This reads only the file's start.
    pub fn is_32_bit(&self) -> bool {
        self.starts_with(b"\x7fELF\x01")
    }

    fn starts_with<const N: usize>(&self, expected: &[u8; N]) -> bool {
        let mut start = [0; N];
        self.file.as_ref().is_some_and(|it| it.read_exact_at(&mut start, 0).is_ok())
            && start == *expected
    }

    /// The file's image, whether or not the guest runs it.
    pub fn unchecked(&self) -> MappedMutexGuard<'_, Image> {
        MutexGuard::map(self.images.lock(), |it| &mut it.get_or_insert_with(|| self.read())[0])
    }

    /// The file's image if the guest runs it, and else an empty one, which names no wrong function.
    pub fn of(&self, space: &AddressSpace) -> MappedMutexGuard<'_, Image> {
        MutexGuard::map(self.images.lock(), |it| {
            let [image, empty] = it.get_or_insert_with(|| self.read());
            if self.loaded_version.is_some() || image.is_loaded_in(space) { image } else { empty }
        })
    }

    fn read(&self) -> [Image; 2] {
        let read = |file: &File| {
            let size = Some(file.metadata().ok()?.len()).filter(|&it| it <= LARGEST_FILE)?;
            let mut bytes = Arc::from_iter(std::iter::repeat_n(0, size.try_into().ok()?));
            file.read_exact_at(Arc::get_mut(&mut bytes)?, 0).ok().map(|()| Image::parse(bytes))
        };
        let is_overwritten = |file| self.loaded_version.is_some_and(|it| Some(it) != version(file));
        let file = self.file.as_ref().filter(|&it| self.is_elf() && !is_overwritten(it));
        let image = file.and_then(read).unwrap_or_default();
        [Image { folder: self.folder.clone(), ..image }, Image::default()]
    }
}

//! Multiboot 1, as `qemu -kernel` does it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tandem_spec::{Error, GuestSpec};

use super::handover::low;
use super::image::{Content, Image, Protocol, Segment, USUAL_CMDLINE_LIMIT};
use super::payload::{Payload, check_fit, cmdline};
use crate::arch::x86::entry::Entry;
use crate::arch::x86::layout::{self, MIB, PAGE};
use crate::arch::x86::places::Places;
use crate::input::Input;

const MAGIC: u32 = 0x1bad_b002;
const HAS_ADDRESSES: u32 = 1 << 16;

/// The fields that we fill in: memory sizes, command line, modules, memory map and loader name.
const INFO_FLAGS: u32 = 1 | 1 << 2 | 1 << 3 | 1 << 6 | 1 << 9;
const INFO_WORDS: usize = 32;

pub(super) struct Header {
    offset: u64,
    /// The header's words, from the magic number on. Any beyond the bytes that were read are zero.
    fields: [u32; 8],
}

impl Header {
    pub(super) fn find(head: &[u8]) -> Option<Self> {
        let words: Vec<_> =
            head.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let is_header = |at: &[u32]| {
            at[0] == MAGIC && at.iter().fold(0u32, |sum, &it| sum.wrapping_add(it)) == 0
        };
        let index = words.windows(3).position(is_header)?;
        let fields = std::array::from_fn(|field| words.get(index + field).copied().unwrap_or(0));
        Some(Self { offset: 4 * index as u64, fields })
    }

    /// The image, if the header has its own load addresses. Otherwise the file must be ELF.
    pub(super) fn flat_image(&self, file_size: u64) -> Option<Result<Image, String>> {
        if self.fields[1] & HAS_ADDRESSES == 0 {
            return None;
        }
        Some(self.read_addresses(file_size))
    }

    fn read_addresses(&self, file_size: u64) -> Result<Image, String> {
        let [.., header, address, data_end, bss_end, entry] = self.fields.map(u64::from);
        let damaged =
            || "it is a truncated Multiboot image, or the addresses in its header are wrong";
        let offset = header.checked_sub(address).and_then(|before| self.offset.checked_sub(before));
        let offset = offset.ok_or_else(damaged)?;
        let size =
            if data_end == 0 { Some(file_size - offset) } else { data_end.checked_sub(address) };
        let size = size.filter(|size| {
            offset + size <= file_size && (address..address + size).contains(&entry)
        });
        let size = size.ok_or_else(damaged)?;
        Ok(Image {
            content: Content::Segments(vec![Segment { offset, size, address }]),
            ranges: std::iter::once(address..bss_end.max(address + size)).collect(),
            entry: Entry::Multiboot(entry),
            protocol: Protocol::Multiboot,
            is_linux: false,
            cmdline_limit: USUAL_CMDLINE_LIMIT,
            initrd_limit: u64::MAX,
        })
    }
}

/// Each module's file and string, from QEMU's `FILE ARGUMENTS,FILE ARGUMENTS`.
fn split_modules(spec: &GuestSpec) -> Vec<(PathBuf, Vec<u8>)> {
    let Some(list) = &spec.initrd else { return Vec::new() };
    let (text, whole) = (list.as_os_str().as_bytes(), spec.initrd_folder.join(list));
    if whole.exists() {
        return vec![(whole, text.into())];
    }
    let (mut strings, mut string, mut bytes) =
        (Vec::new(), Vec::new(), text.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        // A doubled comma is a literal comma.
        if byte == b',' && bytes.next_if_eq(&b',').is_none() {
            strings.push(std::mem::take(&mut string));
        } else {
            string.push(byte);
        }
    }
    let with_file = |string: Vec<u8>| {
        let file = string.split(|&byte| byte == b' ').next().unwrap_or_default();
        (spec.initrd_folder.join(std::ffi::OsStr::from_bytes(file)), string)
    };
    strings.into_iter().chain([string]).map(with_file).collect()
}

/// The files that the initrd option names: one initrd, or a list of Multiboot modules.
pub(crate) fn module_files(spec: &GuestSpec) -> impl Iterator<Item = PathBuf> {
    split_modules(spec).into_iter().map(|(file, _)| file)
}

fn modules(spec: &GuestSpec) -> Result<Vec<(Input, Vec<u8>)>, Error> {
    let open = |(file, string): (PathBuf, _)| Ok((Input::open("module", &file)?, string));
    split_modules(spec).into_iter().map(open).collect()
}

/// Builds the Multiboot information, which must fit in one page: the fixed part, the memory map,
/// the module list and the strings.
pub(super) fn payload(
    spec: &GuestSpec,
    kernel: &Path,
    image: &Image,
    places: &Places,
) -> Result<Payload, Error> {
    let modules = modules(spec)?;
    let cmdline = cmdline(kernel.as_os_str().as_bytes(), spec, image.cmdline_limit)?;
    let map = places.memory_map(spec.memory_bytes());
    let address = |words: usize| low(places.boot_info() + 4 * words as u64);
    let [map_at, modules_at, strings_at] =
        [0, 6 * map.len(), 6 * map.len() + 4 * modules.len()].map(|it| address(INFO_WORDS + it));

    let mut words = vec![0; INFO_WORDS];
    let upper_kib = (spec.memory_bytes().min(layout::HOLE.start) - MIB) >> 10;
    words[..7].copy_from_slice(&[
        INFO_FLAGS,
        low(map[0].1 >> 10),
        low(upper_kib),
        0,
        low(places.cmdline()),
        low(modules.len() as u64),
        modules_at,
    ]);
    (words[11], words[12], words[16]) = (modules_at - map_at, map_at, strings_at);
    let halves = |value: u64| [low(value & 0xffff_ffff), low(value >> 32)];
    for (start, size, kind) in map {
        words.extend([20].into_iter().chain(halves(start)).chain(halves(size)).chain([kind]));
    }
    let (mut files, mut strings, mut end) = (Vec::new(), b"tandem\0".to_vec(), places.free_from());
    for (file, string) in modules {
        let start = end.next_multiple_of(PAGE);
        end = start + file.size;
        if end > layout::HOLE.start {
            return Err(file.refuse("it does not fit below 3 GiB"));
        }
        words.extend([low(start), low(end), strings_at + low(strings.len() as u64), 0]);
        strings.extend(string.into_iter().chain([0]));
        files.push((file, start));
    }
    check_fit(image, places.free_from()..end, spec.memory_bytes())?;
    let info: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).chain(strings).collect();
    if info.len() as u64 > PAGE {
        return Err(Error::config(
            "the list of modules is too long: their names must fit in 3 KiB",
        ));
    }
    Ok(Payload { files, cmdline, info, ..Payload::default() })
}

//! ELF kernels: entered as PVH or Multiboot kernels, or else as Linux's vmlinux is.

use std::fs::File;

use linux_loader::bootparam::setup_header;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use object::{Endianness, ReadCache, ReadRef};

use super::image::{Content, Image, Protocol, Segment, USUAL_CMDLINE_LIMIT};
use super::multiboot;
use crate::arch::x86::entry::Entry;

const PVH_ENTRY_NOTE: u32 = 18;
/// Larger note segments are skipped, because notes are read into memory. Real ones take a few
/// hundred bytes.
const LARGEST_NOTES: u64 = 1 << 20;
pub(super) const TRUNCATED: &str = "it is a truncated or damaged ELF file";
const USER_PROGRAM: &str = "it is an ELF program for user space, not a kernel";

pub(super) fn is_elf(head: &[u8]) -> bool {
    head.starts_with(&elf::ELFMAG)
}

pub(super) fn read(file: &File, file_size: u64, head: &[u8]) -> Result<Image, String> {
    let data = ReadCache::new(file);
    let is_multiboot = multiboot::Header::find(head).is_some();
    match head.get(4) {
        Some(&elf::ELFCLASS32) => {
            read_as::<FileHeader32<Endianness>>(&data, file_size, is_multiboot)
        }
        _ => read_as::<FileHeader64<Endianness>>(&data, file_size, is_multiboot),
    }
}

fn read_as<'a, Header: FileHeader<Endian = Endianness>>(
    data: impl ReadRef<'a>,
    file_size: u64,
    is_multiboot: bool,
) -> Result<Image, String> {
    let header = Header::parse(data).map_err(|_| TRUNCATED)?;
    let endian = header.endian().map_err(|_| TRUNCATED)?;
    check_kind(header.e_machine(endian), header.e_type(endian))?;

    let (mut segments, mut entry) = (Vec::new(), header.e_entry(endian).into());
    let (mut pvh_entry, mut is_linux, mut ranges) = (None, false, Vec::new());
    for part in header.program_headers(endian, data).map_err(|_| TRUNCATED)? {
        let (offset, size) = part.file_range(endian);
        if size > 0 && offset.checked_add(size).is_none_or(|end| end > file_size) {
            return Err(TRUNCATED.into());
        }
        let (address, span): (u64, u64) =
            (part.p_paddr(endian).into(), part.p_memsz(endian).into());
        match part.p_type(endian) {
            elf::PT_INTERP => return Err(USER_PROGRAM.into()),
            elf::PT_LOAD if span.max(size) > 0 => {
                let range = address..address.saturating_add(span.max(size));
                segments.push(Segment { offset, size, address });
                ranges.push((part.p_vaddr(endian).into(), range));
            }
            elf::PT_NOTE if size <= LARGEST_NOTES => {
                // Linker scripts can give a note segment any alignment, but the notes in it are
                // aligned to 4 or 8.
                let align = if part.p_align(endian).into() == 8 {
                    part.p_align(endian)
                } else {
                    Default::default()
                };
                let bytes = part.data(endian, data).map_err(|()| TRUNCATED)?;
                let notes =
                    NoteIterator::<Header>::new(endian, align, bytes).map_err(|_| TRUNCATED)?;
                for note in notes.map_while(Result::ok) {
                    match (note.name(), note.n_type(endian), note.desc().first_chunk()) {
                        // Like QEMU, go by the type alone: NuttX does not name its note "Xen".
                        (_, PVH_ENTRY_NOTE, Some(&at)) => pvh_entry = Some(u32::from_le_bytes(at)),
                        (b"GNU", elf::NT_GNU_ABI_TAG, _) => return Err(USER_PROGRAM.into()),
                        (b"Linux", ..) => is_linux = true,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }

    // Like QEMU, prefer Multiboot to PVH, but only for a 32-bit file.
    let pvh_entry = pvh_entry.filter(|_| !is_multiboot || header.is_class_64());
    entry = pvh_entry.map_or(entry, u64::from);
    let entry = physical(entry, &ranges)
        .ok_or_else(|| format!("its entry point {entry:#x} is in none of its segments"))?;
    let (entry, protocol) = match (pvh_entry, header.is_class_64()) {
        (Some(_), _) => (Entry::Pvh(entry), Protocol::Pvh),
        (None, is_64) if is_multiboot || !is_64 && !is_linux => {
            (Entry::Multiboot(entry), Protocol::Multiboot)
        }
        (None, true) => (Entry::Linux64(entry), Protocol::Linux(vmlinux_setup_header())),
        (None, false) => (Entry::Linux32(entry), Protocol::Linux(vmlinux_setup_header())),
    };
    let (cmdline_limit, initrd_limit) = (USUAL_CMDLINE_LIMIT, u64::MAX);
    Ok(Image {
        content: Content::Segments(segments),
        ranges: ranges.into_iter().map(|(_, range)| range).collect(),
        entry,
        protocol,
        is_linux,
        cmdline_limit,
        initrd_limit,
    })
}

fn check_kind(machine: u16, kind: u16) -> Result<(), String> {
    let other = match machine {
        elf::EM_X86_64 | elf::EM_386 => None,
        elf::EM_AARCH64 => Some("arm64".into()),
        elf::EM_ARM => Some("32-bit ARM".into()),
        elf::EM_RISCV => Some("RISC-V".into()),
        number => Some(format!("machine type {number}")),
    };
    match (other, kind) {
        (Some(name), _) => Err(format!("it is an ELF file for {name}; Tandem runs x86 guests")),
        (None, elf::ET_EXEC) => Ok(()),
        (None, elf::ET_DYN) => Err(format!("{USER_PROGRAM}, or it needs linking with -no-pie")),
        (None, _) => Err("it is an ELF object, module or core file, not a linked kernel".into()),
    }
}

/// The physical address of the entry point. vmlinux gives a physical address in its header, and
/// other kernels give a virtual one.
fn physical(entry: u64, segments: &[(u64, std::ops::Range<u64>)]) -> Option<u64> {
    let translated = segments.iter().filter_map(|(virtual_start, range)| {
        range.start.checked_add(entry.checked_sub(*virtual_start)?).filter(|at| range.contains(at))
    });
    let as_it_is = segments.iter().any(|(_, range)| range.contains(&entry)).then_some(entry);
    as_it_is.into_iter().chain(translated).next()
}

/// A setup header for vmlinux, which has none of its own, with the fields that it reads.
fn vmlinux_setup_header() -> setup_header {
    let header = u32::from_le_bytes(*b"HdrS");
    setup_header {
        boot_flag: 0xaa55,
        header,
        version: 0x020f,
        kernel_alignment: 2 << 20,
        ..Default::default()
    }
}

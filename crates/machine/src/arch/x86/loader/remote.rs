//! A remote processor's firmware. Linux loads it, so Tandem only checks it and hands it over.

use std::io::Write;
use std::os::unix::fs::FileExt;

use object::Endianness;
use object::elf::{ELFCLASS32, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use tandem_spec::{Error, GuestSpec, RemoteprocSpec, Size};

use super::elf;
use crate::arch::x86::layout::MIB;
use crate::input::Input;

const LARGEST_FILE: u64 = 64 * MIB;

/// Where firmware may lie in `memory` bytes. The boot data is below, and Linux's rings are above.
pub(super) fn firmware_range(memory: u64) -> std::ops::Range<u64> {
    MIB..memory / 4 * 3
}

/// An initramfs that has each remote's firmware as `/lib/firmware/NAME.elf`. It is empty without a remote.
pub(crate) fn firmware_archive(spec: &GuestSpec) -> Result<Vec<u8>, Error> {
    const FOLDER: u32 = 0o40_755;
    const FILE: u32 = 0o100_644;
    if spec.remoteproc.is_empty() {
        return Ok(Vec::new());
    }
    let mut entries = Vec::from(["lib", "lib/firmware"].map(|it| (it.into(), FOLDER, Vec::new())));
    for (remote, name) in spec.remoteproc.iter().zip(RemoteprocSpec::names(&spec.remoteproc)) {
        entries.push((format!("lib/firmware/{name}.elf"), FILE, read(remote)?));
    }
    let add = |archive, (path, mode, bytes): &(String, u32, Vec<u8>)| {
        let size = u32::try_from(bytes.len()).map_err(std::io::Error::other)?;
        let mut entry = cpio::NewcBuilder::new(path).mode(*mode).write(archive, size);
        entry.write_all(bytes).and_then(|()| entry.finish())
    };
    let archive = entries.iter().try_fold(Vec::new(), add).and_then(cpio::newc::trailer);
    archive.map_err(|error| Error::config(format!("cannot pack the firmware: {error}")))
}

fn read(remote: &RemoteprocSpec) -> Result<Vec<u8>, Error> {
    let input = Input::open("firmware", &remote.firmware)?;
    let size = usize::try_from(input.size).ok().filter(|_| input.size <= LARGEST_FILE);
    let too_large = || input.refuse(format!("it is larger than {}", Size(LARGEST_FILE)));
    let mut bytes = vec![0; size.ok_or_else(too_large)?];
    input.file.read_exact_at(&mut bytes, 0).map_err(|error| input.refuse(error))?;
    check(&input, &bytes, remote.memory_bytes()).map_err(|problem| input.refuse(problem))?;
    Ok(bytes)
}

fn check(input: &Input, bytes: &[u8], memory: u64) -> Result<(), String> {
    if !elf::is_elf(bytes) {
        return Err("it is not an ELF file".into());
    }
    let (ranges, allowed) =
        (elf::read(&input.file, input.size, bytes)?.ranges, firmware_range(memory));
    if let Some(low) = ranges.iter().find(|it| it.start < allowed.start) {
        return Err(format!("it has a segment at {:#x}; link it at 1 MiB or above", low.start));
    }
    if let Some(end) = ranges.iter().map(|it| it.end).max().filter(|&end| end > allowed.end) {
        return Err(format!(
            "it is too large: it ends at {end:#x}, and may use {} of the remote's {}; give that more with memory=SIZE",
            Size(allowed.end),
            Size(memory)
        ));
    }
    let (entry, table) = match bytes.get(4) {
        Some(&ELFCLASS32) => entry_and_table::<FileHeader32<Endianness>>(bytes),
        _ => entry_and_table::<FileHeader64<Endianness>>(bytes),
    }?;
    let is_loaded = |address| ranges.iter().any(|it| it.contains(&address));
    if !is_loaded(entry) {
        Err(format!("its entry point {entry:#x} is not the physical address of any segment"))
    } else if !is_loaded(table) {
        Err("its resource table is in no segment that gets loaded".into())
    } else {
        Ok(())
    }
}

/// The addresses of the entry point and of the resource table.
fn entry_and_table<Header: FileHeader<Endian = Endianness>>(
    bytes: &[u8],
) -> Result<(u64, u64), String> {
    let header = Header::parse(bytes).map_err(|_| elf::TRUNCATED)?;
    let endian = header.endian().map_err(|_| elf::TRUNCATED)?;
    let sections = header.sections(endian, bytes).map_err(|_| elf::TRUNCATED)?;
    let (_, table) = sections
        .section_by_name(endian, b".resource_table")
        .ok_or("it has no resource table, which is the section .resource_table")?;
    let word = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) as usize;
    let (words, _) = table.data(endian, bytes).map_err(|_| elf::TRUNCATED)?.as_chunks();
    match Vec::from_iter(words.iter().take(4).map(word))[..] {
        [1, count, 0, 0] if count <= words.len() - 4 => {
            Ok((header.e_entry(endian).into(), table.sh_addr(endian).into()))
        }
        _ => Err("its resource table is damaged, or its version is not 1".into()),
    }
}

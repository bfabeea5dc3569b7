//! The structure that tells the kernel where everything is.

use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::ByteValued;

use crate::arch::x86::layout::MIB;
use crate::arch::x86::places::Places;

const UNREGISTERED_LOADER: u8 = 0xff;
const PVH_MAGIC: u32 = 0x336e_c578;

/// Narrows an address or a size to 32 bits. Everything that the kernel is given lies below 4 GiB.
pub(super) fn low(value: u64) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}

pub(super) fn zero_page(
    hdr: setup_header,
    places: &Places,
    map: &[(u64, u64, u32)],
    initrd: Range<u64>,
) -> Vec<u8> {
    let mut page = boot_params { hdr, acpi_rsdp_addr: places.tables, ..Default::default() };
    // Kernels that predate E820 read the KiB above the first MiB here.
    page.alt_mem_k = map.iter().find(|it| it.0 == MIB).map_or(0, |it| low(it.1 >> 10));
    page.hdr.type_of_loader = UNREGISTERED_LOADER;
    page.hdr.cmd_line_ptr = low(places.cmdline());
    page.hdr.ramdisk_image = low(initrd.start);
    page.hdr.ramdisk_size = low(initrd.end - initrd.start);
    for (index, &(addr, size, r#type)) in map.iter().enumerate() {
        page.e820_table[index] = boot_e820_entry { addr, size, r#type };
        page.e820_entries += 1;
    }
    page.as_slice().to_vec()
}

/// PVH's `hvm_start_info`, followed by its module list and its memory map.
pub(super) fn start_info(places: &Places, map: &[(u64, u64, u32)], initrd: Range<u64>) -> Vec<u8> {
    let modlist_paddr = places.boot_info() + size_of::<hvm_start_info>() as u64;
    let info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: (!initrd.is_empty()).into(),
        modlist_paddr,
        cmdline_paddr: places.cmdline(),
        rsdp_paddr: places.tables,
        memmap_paddr: modlist_paddr + size_of::<hvm_modlist_entry>() as u64,
        memmap_entries: low(map.len() as u64),
        ..Default::default()
    };
    let module = hvm_modlist_entry {
        paddr: initrd.start,
        size: initrd.end - initrd.start,
        ..Default::default()
    };
    let mut bytes = [info.as_slice(), module.as_slice()].concat();
    for &(addr, size, type_) in map {
        bytes.extend(hvm_memmap_table_entry { addr, size, type_, reserved: 0 }.as_slice());
    }
    bytes
}

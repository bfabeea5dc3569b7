//! Reads the header of a bzImage. Linux unpacks itself, so any compression works.

use linux_loader::bootparam::{LOADED_HIGH, setup_header};
use vm_memory::ByteValued;

use super::image::{Content, Image, Protocol};
use crate::arch::x86::entry::Entry;
use crate::arch::x86::layout::{MIB, PAGE};

const HEADER: usize = 0x1f1;
const MAGIC: usize = 0x202;
const SECTOR: u64 = 512;
/// Boot protocol 2.02 is the first in which the command line can lie anywhere.
const OLDEST_PROTOCOL: u16 = 0x0202;

pub(super) fn is_bzimage(head: &[u8]) -> bool {
    head.get(MAGIC..MAGIC + 4) == Some(b"HdrS")
}

/// linux-loader reads the header only while it loads. Where the kernel goes, and whether it fits,
/// must be known before there is RAM to load it into.
pub(super) fn read(head: &[u8], file_size: u64) -> Result<Image, String> {
    let mut header = setup_header::default();
    let bytes =
        head.get(HEADER..HEADER + size_of::<setup_header>()).ok_or("it is a truncated bzImage")?;
    header.as_mut_slice().copy_from_slice(bytes);
    if header.version < OLDEST_PROTOCOL || header.loadflags & LOADED_HIGH == 0 {
        let [major, minor] = header.version.to_be_bytes();
        return Err(format!(
            "its boot protocol is {major}.{minor:02}; Tandem needs a bzImage of 2.02 or later"
        ));
    }
    default_later_fields(&mut header);

    let setup_sectors = if header.setup_sects == 0 { 4 } else { u64::from(header.setup_sects) };
    let offset = (1 + setup_sectors) * SECTOR;
    // The size is stated in paragraphs of 16 bytes, rounded up.
    let stated = offset + 16 * u64::from(header.syssize);
    if file_size + 15 < stated || file_size <= offset {
        return Err(format!("it is a truncated bzImage: {file_size} of {stated} bytes"));
    }

    // At the address that it prefers, the kernel need not move before it unpacks.
    let preferred = header.pref_address.max(MIB);
    let address = if header.relocatable_kernel == 0 { MIB } else { preferred };
    let size = file_size - offset;
    let end = address.saturating_add(size).max(preferred.saturating_add(header.init_size.into()));
    header.code32_start = u32::try_from(address).unwrap_or(0);
    Ok(Image {
        content: Content::BzImage(address),
        ranges: std::iter::once(address..end).collect(),
        entry: Entry::Linux32(address),
        // Others, such as Memtest86+, have a version too, but no compressed payload.
        is_linux: header.kernel_version != 0 && header.payload_length != 0,
        cmdline_limit: u64::from(header.cmdline_size).min(PAGE - 1).try_into().unwrap_or(0),
        initrd_limit: u64::from(header.initrd_addr_max) + 1,
        protocol: Protocol::Linux(header),
    })
}

/// In an older header, the setup code lies where later protocols have these fields.
fn default_later_fields(header: &mut setup_header) {
    let version = header.version;
    if version < 0x020a {
        (header.pref_address, header.init_size) = (0, 0);
    }
    if version < 0x0208 {
        header.payload_length = 0;
    }
    if version < 0x0206 {
        header.cmdline_size = 255;
    }
    if version < 0x0205 {
        header.relocatable_kernel = 0;
    }
    if version < 0x0204 {
        header.syssize &= 0xffff;
    }
    if version < 0x0203 {
        header.initrd_addr_max = 0x37ff_ffff;
    }
}

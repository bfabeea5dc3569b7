//! Guesses the format of a file that Tandem cannot boot, for the error message.

const COMPRESSORS: [(&[u8], &str); 7] = [
    (b"\x1f\x8b", "gzip"),
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\x02\x21\x4c\x18", "lz4"),
    (b"\x04\x22\x4d\x18", "lz4"),
    (b"BZh", "bzip2"),
    (b"\x89LZO", "lzop"),
];

/// Describes the file that starts with `head`, and says what to do about it.
pub(super) fn describe(head: &[u8]) -> String {
    let has =
        |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|at| at.starts_with(magic));
    if let Some((_, name)) = COMPRESSORS.iter().find(|(magic, _)| has(0, magic)) {
        return format!(
            "it is {name}-compressed data; unpack it if it is an ELF kernel, and give it to \
             --initrd if it is an initrd"
        );
    }
    let seems = if has(0, b"07070") {
        return "it is a cpio archive, which is an initrd; give it to --initrd".into();
    } else if has(0x38, b"ARM\x64") {
        "an arm64 Image"
    } else if has(0x38, b"RSC\x05") {
        "a RISC-V Image"
    } else if has(0x24, b"\x18\x28\x6f\x01") {
        "a 32-bit ARM zImage"
    } else if has(0, b"\x27\x05\x19\x56") {
        "a U-Boot image"
    } else if head.as_chunks().0.contains(&0xe852_50d6u32.to_le_bytes()) {
        "a Multiboot 2 image"
    } else if has(0, b"MZ") && head.len() < 0x206 {
        "a truncated bzImage"
    } else if has(0, b"MZ") {
        "an EFI program"
    } else if has(0x1fe, b"\x55\xaa") || has(0, b"QFI\xfb") {
        "a disk image, or a truncated bzImage"
    } else if head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
        "text"
    } else {
        "data of an unknown format"
    };
    format!("it seems to be {seems}; Tandem boots an x86 bzImage, ELF file or Multiboot 1 image")
}

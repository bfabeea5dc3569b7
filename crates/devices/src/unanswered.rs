//! A place where a guest has looked for a device and found none, and how it is told to the user.

use std::fmt;

use serde::Serialize;

/// A port or an address that the guest has used, and where no device answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unanswered {
    /// Whether it is a port, and not a physical address.
    pub is_port: bool,
    /// The port or the address.
    pub address: u64,
    /// How often it was read. Each read gave all ones.
    pub reads: u64,
    /// How often it was written.
    pub writes: u64,
}

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { is_port, address, reads, writes } = *self;
        write!(f, "{} {address:#x}", if is_port { "port" } else { "address" })?;
        if let Some(name) = usual_device(is_port, address) {
            write!(f, " ({name})")?;
        }
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(f, ": {reads} read{}, {writes} write{}", plural(reads), plural(writes))
    }
}

/// What another PC has at a port or an address where this one has nothing.
fn usual_device(is_port: bool, address: u64) -> Option<&'static str> {
    Some(match (is_port, address) {
        (true, 0x00..=0x1f | 0x81..=0x8f | 0xc0..=0xdf) => "the ISA DMA controller",
        (true, 0x60) => "the keyboard",
        (true, 0xb2 | 0xb3) => "system management mode",
        (true, 0xe9 | 0x402) => "QEMU's debug console",
        (true, 0x170..=0x177 | 0x1f0..=0x1f7 | 0x376 | 0x3f6) => "an IDE disk",
        (true, 0x1ce..=0x1d0 | 0x3b0..=0x3df) => "VGA",
        (true, 0x278..=0x27f | 0x378..=0x37f) => "a parallel port",
        (true, 0x2f8..=0x2ff) => "COM2",
        (true, 0x3e8..=0x3ef) => "COM3",
        (true, 0x2e8..=0x2ef) => "COM4",
        (true, 0x3f0..=0x3f7) => "a floppy disk",
        (true, 0x501) => "QEMU's isa-debug-exit, which is at 0xf4 here",
        (true, 0x514..=0x51b) => "fw_cfg's DMA",
        (false, 0xb000_0000..=0xbfff_ffff) => "ECAM on QEMU's q35; the MCFG table gives ours",
        (false, 0xfed4_0000..=0xfed4_4fff) => "a TPM",
        (false, 0xfed9_0000..=0xfed9_0fff) => "an IOMMU",
        (false, 0xffc0_0000..=0xffff_ffff) => "the firmware's flash",
        _ => return None,
    })
}

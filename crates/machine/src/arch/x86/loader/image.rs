//! What a kernel file asks for, whatever its format.

use std::ops::Range;

use linux_loader::bootparam::setup_header;
use tandem_spec::GuestSpec;

use crate::arch::x86::entry::Entry;

/// Linux's limit on the command line. It also applies to a kernel that states no limit.
pub(super) const USUAL_CMDLINE_LIMIT: usize = 2047;

/// A part of the file, and where it goes.
pub(super) struct Segment {
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) address: u64,
}

/// How the file gets into RAM.
pub(super) enum Content {
    /// linux-loader loads it at this address.
    BzImage(u64),
    /// linux-loader has no Multiboot loader, and its ELF loader takes neither a 32-bit file nor an
    /// entry point that is a virtual address. So these are copied here.
    Segments(Vec<Segment>),
}

/// How the kernel learns about the machine.
pub(super) enum Protocol {
    /// Linux's boot protocol: a zero page that contains this header.
    Linux(setup_header),
    Pvh,
    Multiboot,
}

/// What a kernel file asks for.
pub(super) struct Image {
    pub(super) content: Content,
    /// The memory that the kernel uses before it reads the memory map.
    pub(super) ranges: Vec<Range<u64>>,
    pub(super) entry: Entry,
    pub(super) protocol: Protocol,
    pub(super) is_linux: bool,
    pub(super) cmdline_limit: usize,
    /// The initrd must end at or below this.
    pub(super) initrd_limit: u64,
}

impl Image {
    pub(super) fn has_agent(&self, spec: &GuestSpec) -> bool {
        self.is_linux && spec.wants_agent()
    }
}

//! The compressors that a kernel's image can be built with.

use std::str::FromStr;

use tandem_spec::values;

/// How the kernel in a bzImage is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Compression {
    Gzip,
    Xz,
    /// Boots soonest.
    #[default]
    Lz4,
    Zstd,
}

pub(crate) const COMPRESSIONS: [(&str, Compression); 4] = [
    ("gzip", Compression::Gzip),
    ("xz", Compression::Xz),
    ("lz4", Compression::Lz4),
    ("zstd", Compression::Zstd),
];

impl FromStr for Compression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::choice(text, &COMPRESSIONS)
    }
}

impl Compression {
    pub(crate) fn name(self) -> &'static str {
        COMPRESSIONS[self as usize].0
    }
}

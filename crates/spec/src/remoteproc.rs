//! A second processor that a Linux guest loads and starts.

use std::path::PathBuf;
use std::str::FromStr;

use crate::gdb::GdbSpec;
use crate::link::{split_fields, unknown_field};
use crate::mode::Mode;
use crate::size::Size;
use crate::values;

const MIN_MEMORY: u64 = 2 << 20;
/// A larger BAR would lie above 4 GiB, out of the reach of 32-bit firmware.
const MAX_MEMORY: u64 = 256 << 20;
const LONGEST_STEM: usize = 32;

/// `FIRMWARE[,memory=SIZE][,mode=M][,gdb=SOCKET|PORT]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RemoteprocSpec {
    /// An ELF file with a resource table.
    pub firmware: PathBuf,
    /// Its RAM, which is also its link's shared memory.
    pub memory: Option<u64>,
    /// Without one, the guest's.
    pub mode: Option<Mode>,
    /// Where it waits for gdb, once Linux has started it.
    pub gdb: Option<GdbSpec>,
}

impl RemoteprocSpec {
    /// The RAM in bytes.
    pub fn memory_bytes(&self) -> u64 {
        self.memory.unwrap_or(16 << 20)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let memory = self.memory_bytes();
        if memory.is_power_of_two() && (MIN_MEMORY..=MAX_MEMORY).contains(&memory) {
            return Ok(());
        }
        let [least, most, asked] = [MIN_MEMORY, MAX_MEMORY, memory].map(Size);
        Err(format!(
            "a remote processor's memory is a power of two from {least} to {most}, not {asked}"
        ))
    }

    /// The name of each: that of its file in plain characters, with a number if that is taken.
    pub fn names(all: &[Self]) -> Vec<String> {
        let mut names = Vec::<String>::new();
        for remote in all {
            let stem = remote.firmware.file_stem().unwrap_or_default().to_string_lossy();
            let plain = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
            let stem = String::from_iter(stem.chars().take(LONGEST_STEM).map(plain));
            let mut candidates =
                [stem.clone()].into_iter().chain((2..).map(|n| format!("{stem}-{n}")));
            names.extend(candidates.find(|it| !it.is_empty() && !names.contains(it)));
        }
        names
    }
}

impl FromStr for RemoteprocSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (firmware, fields) = split_fields(text)?;
        let mut spec = Self { firmware, ..Self::default() };
        for field in fields {
            match field.split_once('=') {
                Some(("mode", mode)) => spec.mode = Some(mode.parse()?),
                Some(("gdb", address)) => spec.gdb = Some(address.parse()?),
                Some(("memory", size)) => spec.memory = Some(values::memory_size(size)?),
                _ => return Err(unknown_field(&field, "memory=SIZE, mode=M or gdb=SOCKET|PORT")),
            }
        }
        Ok(spec)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_plain_and_distinct() {
        let all = ["a/fw.elf,memory=4", "b/fw.elf", "fw-2", "x \x1b].elf,mode=simple"];
        let all = all.map(|text| text.parse::<RemoteprocSpec>().unwrap());
        assert_eq!(RemoteprocSpec::names(&all), ["fw", "fw-2", "fw-2-2", "x___"]);
        assert_eq!((all[0].memory, all[3].mode), (Some(4 << 20), Some(Mode::Simple)));
    }
}

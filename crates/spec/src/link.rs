//! Links: those that a system makes for its guests, and those that a guest joins at a socket.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;
use tandem_queue::Side;

use crate::mode::Mode;
use crate::values::{self, de};

/// The most vectors that an ivshmem peer has. No link has more channels.
pub const MAX_VECTORS: u16 = 64;

/// A link between members of one system.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct LinkSpec {
    /// A mailbox, unless this says otherwise.
    #[serde(deserialize_with = "de::parsed")]
    pub kind: Option<LinkKind>,
    /// A guest's place in this list is its side of a mailbox, or its ivshmem ID.
    #[serde(deserialize_with = "de::list")]
    pub guests: Vec<String>,
    /// The mode of every end. Without one, each guest's own `mode` holds.
    #[serde(deserialize_with = "de::parsed")]
    pub mode: Option<Mode>,
    /// The size of the shared memory.
    #[serde(deserialize_with = "de::byte_size")]
    pub shm: Option<u64>,
    /// Each ivshmem peer's vectors.
    #[serde(deserialize_with = "de::number")]
    pub vectors: Option<u16>,
    /// Whether side 1 of a mailbox, or the next ivshmem ID, is left for a test's scripted peer.
    #[serde(deserialize_with = "de::flag")]
    pub scripted: bool,
}

/// The device that a link gives its guests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// Tandem's mailbox, for two ends.
    #[default]
    Mailbox,
    /// QEMU's `ivshmem-doorbell`, for many.
    Ivshmem,
}

impl FromStr for LinkKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::choice(text, &[("mailbox", Self::Mailbox), ("ivshmem", Self::Ivshmem)])
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(group = clap::ArgGroup::new("links").multiple(true)))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct SocketLinks {
    /// Add a mailbox, linked to the other guest that names SOCKET; may be repeated
    #[cfg_attr(feature = "clap", arg(long, group = "links"))]
    #[cfg_attr(feature = "clap", arg(value_name = "SOCKET[,mode=M][,shm=SIZE][,side=0|1]"))]
    #[serde(deserialize_with = "de::list")]
    pub mbox_peer: Vec<MailboxSpec>,
    /// Add an ivshmem-doorbell device, a client of the server at SOCKET; may be repeated
    #[cfg_attr(feature = "clap", arg(long, group = "links"))]
    #[cfg_attr(feature = "clap", arg(value_name = "SOCKET[,vectors=N][,mode=M]"))]
    #[serde(deserialize_with = "de::list")]
    pub ivshmem: Vec<IvshmemSpec>,
    /// Add an ivshmem-plain device, whose memory is FILE; a new one gets SIZE [default: 4M]
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE[,size=SIZE]"))]
    #[serde(deserialize_with = "de::list")]
    pub ivshmem_plain: Vec<MemoryFileSpec>,
    /// A link's shared memory, a power of two from 4K [default: 2M, or the peer's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = values::byte_size))]
    #[serde(deserialize_with = "de::byte_size")]
    pub shm: Option<u64>,
    /// Start the guest only when every link has a peer
    #[cfg_attr(feature = "clap", arg(long, requires = "links"))]
    #[serde(deserialize_with = "de::flag")]
    pub wait_peer: bool,
}

/// One end of a mailbox link at a socket: `SOCKET[,mode=M][,shm=SIZE][,side=0|1]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MailboxSpec {
    /// Where the two ends meet.
    pub socket: PathBuf,
    /// Without one, the guest's.
    pub mode: Option<Mode>,
    /// Without one, the guest's, or else whatever the link has.
    pub shm: Option<u64>,
    /// Without one, whichever is free.
    pub side: Option<Side>,
}

impl FromStr for MailboxSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (socket, fields) = split_fields(text)?;
        let mut spec = Self { socket, ..Self::default() };
        for field in fields {
            match field.split_once('=') {
                Some(("mode", mode)) => spec.mode = Some(mode.parse()?),
                Some(("shm", size)) => spec.shm = Some(values::byte_size(size)?),
                Some(("side", "0")) => spec.side = Some(Side::Zero),
                Some(("side", "1")) => spec.side = Some(Side::One),
                _ => return Err(unknown_field(&field, "mode=M, shm=SIZE, side=0 or side=1")),
            }
        }
        Ok(spec)
    }
}

/// A client of an ivshmem server at a socket: `SOCKET[,vectors=N][,mode=M]`.
#[derive(Clone, Debug, PartialEq)]
pub struct IvshmemSpec {
    /// Where the server listens.
    pub socket: PathBuf,
    /// The device's MSI-X vectors.
    pub vectors: u16,
    /// Without one, the guest's.
    pub mode: Option<Mode>,
}

impl FromStr for IvshmemSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (socket, fields) = split_fields(text)?;
        let mut spec = Self { socket, vectors: 1, mode: None };
        for field in fields {
            let unknown = || unknown_field(&field, "vectors=N or mode=M");
            match field.split_once('=') {
                Some(("mode", mode)) => spec.mode = Some(mode.parse()?),
                Some(("vectors", count)) => spec.vectors = count.parse().map_err(|_| unknown())?,
                _ => return Err(unknown()),
            }
        }
        Ok(spec)
    }
}

/// The file of an ivshmem-plain device: `FILE[,size=SIZE]`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemoryFileSpec {
    /// It is made if it is missing.
    pub file: PathBuf,
    /// The size that it must have, or gets if it is empty.
    pub size: Option<u64>,
}

impl FromStr for MemoryFileSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (file, fields) = split_fields(text)?;
        let mut spec = Self { file, size: None };
        for field in fields {
            match field.split_once('=') {
                Some(("size" | "shm", size)) => spec.size = Some(values::byte_size(size)?),
                _ => return Err(unknown_field(&field, "size=SIZE")),
            }
        }
        Ok(spec)
    }
}

/// The path, and the fields after it. As in QEMU, two commas stand for one in a path.
pub(crate) fn split_fields(text: &str) -> Result<(PathBuf, Vec<String>), String> {
    let marked = text.replace(",,", "\0");
    let mut fields = marked.split(',').map(|field| field.replace('\0', ","));
    match fields.next() {
        Some(path) if !path.is_empty() => Ok((path.into(), fields.collect())),
        _ => Err("the path is empty".into()),
    }
}

pub(crate) fn unknown_field(field: &str, known: &str) -> String {
    format!("{field:?} is not {known}; write a comma in a path twice")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mailbox_has_a_path_and_options() {
        let expected = MailboxSpec {
            socket: "a,b.sock".into(),
            mode: Some(Mode::Receive),
            shm: Some(64 << 10),
            side: Some(Side::One),
        };
        assert_eq!("a,,b.sock,side=1,mode=recieve,shm=64K".parse(), Ok(expected));
        assert!(MailboxSpec::from_str("s,side=2").unwrap_err().contains("side=2"));
        assert!(MailboxSpec::from_str(",mode=both").is_err());
    }
}

//! The limits on a link's memory and peers.

pub use tandem_spec::MAX_VECTORS;

pub(crate) const MIN_SHM_SIZE: u64 = 4 << 10;
pub(crate) const MAX_SHM_SIZE: u64 = 64 << 30;

/// The most clients that a broker has at one time.
pub const MAX_PEERS: u16 = 256;

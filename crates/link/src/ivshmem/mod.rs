//! QEMU's ivshmem protocol, in which a server hands many peers one memory and each other's eventfds.
//!
//! Only the server sends. A message is a little-endian `i64` with at most one descriptor. A new
//! client gets the version; its own ID; -1 with the memory; and then each peer's ID once for each
//! vector, with that vector's eventfd, its own last. After that, an ID with a descriptor means that
//! a peer joined, and an ID without one means that it left.
//!
//! Tandem adds one thing. A client whose guest restarts sends the byte `R`. Our broker
//! tells the others that it left and joined, and answers with the client's own ID and no
//! descriptor. Any other server hangs up, and the client then connects again.

mod broker;
mod client;
mod outbox;

pub use broker::{Broker, BrokerOptions};
pub use client::{Client, Connection, Peers};

use crate::error::Error;
pub use crate::limits::{MAX_PEERS, MAX_VECTORS};

const VERSION: i64 = 0;
const MEMORY: i64 = -1;
const RESTART: u8 = b'R';

/// The protocol has no refusal, so our broker sends these in place of the version. QEMU then
/// prints the number, and our client the reason.
const TOO_MANY_PEERS: i64 = -256;
const OUT_OF_DESCRIPTORS: i64 = -24;

/// Refuses a number of vectors that a peer cannot have.
pub fn check_vectors(vectors: u16) -> Result<(), Error> {
    if (1..=MAX_VECTORS).contains(&vectors) { Ok(()) } else { Err(Error::BadVectors(vectors)) }
}

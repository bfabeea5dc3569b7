//! An entry of the boot cache.

use std::io::{self, Read};

use tandem_cache::{Key, decode, encode};
use tandem_machine::BootCheckpoint;

/// Gives one byte at a time, so that what is left shows how far a buffered reader has come.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}

/// An entry is parsed before its checksum is known, so any bytes reach the parser.
pub fn boot_cache(bytes: &[u8]) -> bool {
    let (key, mut entry) = (Key::default(), Vec::new());
    encode(&key, &(), &mut entry).unwrap();
    entry.splice(entry.len() - 8..entry.len() - 8, bytes.iter().copied());
    assert!(decode::<BootCheckpoint>(&key, &entry[..], entry.len() as u64).is_none());
    // Small counts let the parser get past the first list, to the devices.
    let small = Vec::from_iter(
        entry.iter().enumerate().map(|(at, byte)| if at < 20 { *byte } else { byte % 2 }),
    );
    let mut unread = Trickle(&small);
    assert!(decode::<BootCheckpoint>(&key, &mut unread, small.len() as u64).is_none());
    small.len() - unread.0.len() > 100
}

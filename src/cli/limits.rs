//! The resource limits of this process.

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

use crate::signals;

/// Allows as many descriptors as the hard limit does, and turns the limit on a file's size into an
/// error. Call before any thread exists.
pub fn raise() {
    signals::survive_file_size_limit();
    // ivshmem takes a descriptor for each vector of each peer. Nothing here uses select().
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard));
}

//! Copies bytes from one stream to another.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

/// The most bytes that are copied at once. It is also the largest payload of a tunnel's frame.
pub(crate) const CHUNK: usize = 30 << 10;

/// Copies to the end of `from`. `io::copy` would use splice, which locks a pipe while it waits.
pub fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; CHUNK];
    while let Ok(count @ 1..) = from.read(&mut bytes) {
        to.write_all(&bytes[..count])?;
    }
    Ok(())
}

/// Joins two connections, until `server` has no more to say. `from_client` reads from `client`.
pub fn relay(from_client: impl Read + Send, client: &UnixStream, server: &UnixStream) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = pump(from_client, server);
            let _ = server.shutdown(Shutdown::Write);
        });
        let _ = pump(server, client);
        for stream in [client, server] {
            let _ = stream.shutdown(Shutdown::Both);
        }
    });
}

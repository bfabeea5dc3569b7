//! Carries many connections over one byte stream. Each has its own window, so a reader that stalls
//! holds no other up.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;

use crate::relay::CHUNK;

/// How many frames of a connection may be on their way.
const WINDOW: usize = 8;

// A frame is its kind, its connection and its payload's length, as 32-bit numbers, and the payload.
const HEARTBEAT: u32 = 0;
const OPEN: u32 = 1;
/// An empty one is the end of that direction.
const DATA: u32 = 2;
/// One DATA frame has been passed on.
const TAKEN: u32 = 3;
/// The connection's reader has gone.
const REFUSED: u32 = 4;
/// The sender now takes connections.
const READY: u32 = 5;

/// One end. Only one of the two may open connections.
pub struct Tunnel {
    output: Mutex<Box<dyn Write + Send>>,
    connections: Mutex<BTreeMap<u32, Connection>>,
    last_id: AtomicU32,
}

struct Connection {
    socket: Arc<UnixStream>,
    arrived: SyncSender<Vec<u8>>,
    /// Has an item for each frame that is on its way.
    in_flight: Receiver<()>,
}

/// Forgets a connection when both of its threads have ended.
struct Lease(Arc<Tunnel>, u32);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.connections.lock().remove(&self.1);
    }
}

impl Tunnel {
    /// [`Self::serve`] must be given the other direction.
    pub fn new(output: impl Write + Send + 'static) -> Arc<Self> {
        let output = Mutex::new(Box::new(output) as _);
        Arc::new(Self { output, connections: Mutex::default(), last_id: AtomicU32::new(0) })
    }

    /// Sends a frame that means nothing.
    pub fn heartbeat(&self) -> io::Result<()> {
        self.send(HEARTBEAT, 0, &[])
    }

    /// Tells the other end that it may open connections. Its `serve` then calls `on_ready`.
    pub fn announce_ready(&self) -> io::Result<()> {
        self.send(READY, 0, &[])
    }

    /// Carries `socket` to the other end.
    pub fn open(self: &Arc<Self>, socket: UnixStream) -> io::Result<()> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let start = self.add(id, socket);
        self.send(OPEN, id, &[])?;
        start()
    }

    /// Reads frames until `input` ends or is wrong, and then cuts all connections. It never writes,
    /// so two ends cannot wait for each other.
    pub fn serve(
        self: &Arc<Self>,
        mut input: impl Read,
        mut on_ready: impl FnMut(),
        mut on_open: impl FnMut(UnixStream),
    ) -> io::Error {
        let error = loop {
            if let Err(error) = self.serve_frame(&mut input, &mut on_ready, &mut on_open) {
                break error;
            }
        };
        let connections = std::mem::take(&mut *self.connections.lock());
        for connection in connections.values() {
            // What has arrived is still passed on.
            let _ = connection.socket.shutdown(Shutdown::Read);
        }
        error
    }

    fn serve_frame(
        self: &Arc<Self>,
        input: &mut impl Read,
        on_ready: &mut impl FnMut(),
        on_open: &mut impl FnMut(UnixStream),
    ) -> io::Result<()> {
        let garbled = || io::Error::new(io::ErrorKind::InvalidData, "its channel is garbled");
        let mut header = [[0; 4]; 3];
        input.read_exact(header.as_flattened_mut())?;
        let [kind, id, length] = header.map(u32::from_le_bytes);
        if length as usize > CHUNK {
            return Err(garbled());
        }
        let mut payload = vec![0; length as usize];
        input.read_exact(&mut payload)?;
        let connections = self.connections.lock();
        match (kind, connections.get(&id)) {
            (HEARTBEAT, _) => {}
            (READY, _) => on_ready(),
            (OPEN, None) => {
                drop(connections);
                let (ours, theirs) = UnixStream::pair()?;
                self.add(id, ours)()?;
                on_open(theirs);
            }
            (DATA, Some(connection)) => {
                connection.arrived.try_send(payload).map_err(|_| garbled())?
            }
            (TAKEN, Some(connection)) => _ = connection.in_flight.try_recv(),
            (REFUSED, Some(connection)) => _ = connection.socket.shutdown(Shutdown::Read),
            // These can cross the end of their connection.
            (TAKEN | REFUSED, None) => {}
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// Returns what starts the connection's threads.
    fn add(self: &Arc<Self>, id: u32, socket: UnixStream) -> impl FnOnce() -> io::Result<()> {
        let (socket, lease) = (Arc::new(socket), Arc::new(Lease(self.clone(), id)));
        let ((arrived, arrivals), (window, in_flight)) =
            (mpsc::sync_channel(WINDOW + 1), mpsc::sync_channel(WINDOW));
        self.connections
            .lock()
            .insert(id, Connection { socket: socket.clone(), arrived, in_flight });
        move || {
            let other = (lease.clone(), socket.clone());
            std::thread::Builder::new().spawn(move || other.0.send_all(&other.1, &window))?;
            std::thread::Builder::new()
                .spawn(move || lease.deliver_all(&socket, &arrivals))
                .map(drop)
        }
    }

    fn send(&self, kind: u32, id: u32, payload: &[u8]) -> io::Result<()> {
        let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
        let header = [kind, id, length].map(u32::to_le_bytes);
        self.output.lock().write_all(&[header.as_flattened(), payload].concat())
    }
}

impl Lease {
    fn send_all(&self, mut socket: &UnixStream, window: &SyncSender<()>) -> io::Result<()> {
        let mut bytes = vec![0; CHUNK];
        while let Ok(count @ 1..) = socket.read(&mut bytes) {
            window.send(()).map_err(io::Error::other)?;
            self.0.send(DATA, self.1, &bytes[..count])?;
        }
        self.0.send(DATA, self.1, &[])
    }

    fn deliver_all(&self, mut socket: &UnixStream, arrivals: &Receiver<Vec<u8>>) {
        for bytes in arrivals.iter().take_while(|bytes| !bytes.is_empty()) {
            // If the tunnel has failed, `serve` says so.
            if socket.write_all(&bytes).is_err() {
                let _ = self.0.send(REFUSED, self.1, &[]);
            }
            let _ = self.0.send(TAKEN, self.1, &[]);
        }
        let _ = socket.shutdown(Shutdown::Write);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_connection_holds_no_other_up_and_a_closed_one_refuses_its_writer() {
        let (near_wire, far_wire) = UnixStream::pair().unwrap();
        let [near, far] = [&near_wire, &far_wire].map(|it| Tunnel::new(it.try_clone().unwrap()));
        let (opened, far_ends) = mpsc::channel();
        let serving = near.clone();
        std::thread::spawn(move || serving.serve(near_wire, || {}, drop));
        std::thread::spawn(move || far.serve(far_wire, || {}, |it| opened.send(it).unwrap()));
        let connect = || {
            let (ours, carried) = UnixStream::pair().unwrap();
            near.open(carried).unwrap();
            (ours, far_ends.recv().unwrap())
        };

        let ((stalled, unread), (mut writer, mut reader)) = (connect(), connect());
        let endless = std::thread::spawn(move || crate::relay::pump(io::repeat(0), stalled));
        let sent = Vec::from_iter((0..=250).cycle().take(4 << 20));
        let (copy, mut received) = (sent.clone(), Vec::new());
        std::thread::spawn(move || writer.write_all(&copy).unwrap());
        reader.read_to_end(&mut received).unwrap();
        assert!(received == sent);
        drop(unread);
        assert_eq!(endless.join().unwrap().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}

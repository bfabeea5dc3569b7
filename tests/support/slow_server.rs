//! An ivshmem server that gives its only client the second of two vectors late.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

pub struct SlowServer {
    stream: UnixStream,
    pub vectors: [EventFd; 2],
}

impl SlowServer {
    /// Accepts the client, and sends it the version, the ID 0, the memory and the first vector.
    pub fn accept(listener: &UnixListener) -> Self {
        let (memory, (stream, _)) = (tempfile::tempfile().unwrap(), listener.accept().unwrap());
        memory.set_len(4096).unwrap();
        let server = Self { stream, vectors: [(); 2].map(|()| EventFd::new(0).unwrap()) };
        server.send(0, &[]);
        server.send(0, &[]);
        server.send(-1, &[memory.as_raw_fd()]);
        server.send_vector(0);
        server
    }

    pub fn send_vector(&self, vector: usize) {
        self.send(0, &[self.vectors[vector].as_raw_fd()]);
    }

    fn send(&self, number: i64, fds: &[i32]) {
        self.stream.send_with_fds(&[&number.to_le_bytes()[..]], fds).unwrap();
    }
}

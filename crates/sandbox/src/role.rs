//! The kinds of threads.

/// A thread's job, which decides the system calls and the files that it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sets boots up and serves the standard streams. It may do all that any other role may, and more.
    Process,
    /// A boot's event loop, which interrupts the guest. It opens no file.
    Events,
    /// Runs a guest and its devices. It opens no file.
    Vcpu,
    /// Serves a UNIX socket.
    Socket,
    /// Serves a shared folder.
    Share,
    /// Uses descriptors that are open already.
    Plain,
}

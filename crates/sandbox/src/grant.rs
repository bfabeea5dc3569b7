//! The paths that a sandbox is asked to allow.

use std::path::PathBuf;

/// What a path is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// A file or a folder that the set-up reads.
    Read,
    /// A file that the set-up opens to read and write. It is made if it is missing.
    Write,
    /// Like `Write`, but a new file is accessible only to its owner.
    WritePrivately,
    /// A device node, which is opened to read and write and takes ioctls.
    Control,
    /// A UNIX socket to listen on, with its lock file. Landlock can grant that only for the whole
    /// folder.
    Socket,
    /// A UNIX socket that another process serves. It needs system calls, but no Landlock rule.
    Connect,
    /// Socket pairs. They have no path, so the grant's path is ignored.
    SocketPair,
    /// A folder that a guest reads.
    ReadShare,
    /// A folder that a guest reads and changes.
    WriteShare,
    /// A folder in which the set-up reads, makes and removes files.
    Cache,
    /// The folder of tracepoints that page faults are timed with.
    Tracepoints,
}

/// A path, and what it is for.
#[derive(Clone, Debug)]
pub struct Grant(pub PathBuf, pub Access);

use tandem_link::Error::{BadVectors, BrokerFull, BrokerOutOfDescriptors};
use tandem_machine as machine;

/// What went wrong. Its text says what failed, on what and, where it can, what to do.
///
/// After a failed wait, further lines show the end of the console. `Debug` prints the same text, so
/// that a test which fails with `?` or `unwrap` is readable.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option is out of range, or the options do not fit together.
    Config,
    /// The kernel or the initrd cannot be read or is of the wrong kind.
    Image,
    /// There is no KVM here, or none that can run this guest.
    Kvm,
    /// The link or the broker is full, or has another size or this side taken.
    LinkRefused,
    /// The link's socket cannot be used, or what listens there is no peer.
    Link,
    /// The host refused a resource, such as memory or descriptors.
    Host,
    /// A deadline passed.
    TimedOut,
    /// The guest ended first; [`Vm::wait`](crate::Vm::wait) says how.
    Ended,
    /// The guest's agent cannot serve: a share did not mount, or its channel was garbled.
    Agent,
    /// A trace or a command's output could not be written.
    Output,
    /// The reader of a command's output has gone: its writer failed with `BrokenPipe`.
    OutputClosed,
    /// The [`StopToken`](crate::StopToken) was used before the guest started.
    Stopped,
    /// A queue's other end has closed or died.
    PeerGone,
    /// A queue's memory breaks the layout's rules, or has another version or size.
    Corrupt,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn from_machine(error: impl std::borrow::Borrow<machine::Error>) -> Self {
        let kind = match error.borrow() {
            machine::Error::Config(_) => ErrorKind::Config,
            machine::Error::Input { .. } => ErrorKind::Image,
            machine::Error::Kvm(_) => ErrorKind::Kvm,
            machine::Error::Link { source: tandem_link::Error::Refused(_), .. } => {
                ErrorKind::LinkRefused
            }
            machine::Error::Link { source: BrokerFull | BrokerOutOfDescriptors, .. } => {
                ErrorKind::LinkRefused
            }
            machine::Error::Link { source: BadVectors(_), .. } => ErrorKind::Config,
            machine::Error::Link { .. } => ErrorKind::Link,
            machine::Error::Host(_) | machine::Error::Failed(_) => ErrorKind::Host,
            machine::Error::TimedOut { .. } => ErrorKind::TimedOut,
            machine::Error::Stopped => ErrorKind::Stopped,
        };
        Self::new(kind, error.borrow())
    }

    pub(crate) fn check_range(offset: usize, count: usize, size: u64) -> Result<(), Self> {
        if offset.checked_add(count).is_some_and(|end| end as u64 <= size) {
            return Ok(());
        }
        let size = tandem_link::Size(size);
        Err(Self::new(
            ErrorKind::Config,
            format!("{count} bytes at {offset} are not within the {size} of shared memory"),
        ))
    }

    /// Says which guest of a pair it is about.
    pub(crate) fn about(self, guest: &str) -> Self {
        Self::new(self.kind, format!("guest {guest}: {}", self.message))
    }

    /// The cause, for code to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl From<tandem_os::OsError> for Error {
    fn from(error: tandem_os::OsError) -> Self {
        Self::new(ErrorKind::Host, error)
    }
}

//! The one error that users see.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use tandem_os::OsError;
use tandem_sandbox::SandboxError;

type Cause = dyn std::error::Error + Send + Sync;

/// What went wrong. Its text says what failed, on what and, where it can, what to do.
///
/// The text is complete by itself. For code, there is a [`kind`](Self::kind), and
/// [`source`](std::error::Error::source) leads to the cause with its own type, such as an
/// [`std::io::Error`]. Two errors are equal if their kinds and their texts are.
///
/// After a failed wait, further lines show the end of the console. `Debug` prints the same text, so
/// that a test which fails with `?` or `unwrap` is readable.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    cause: Option<Arc<Cause>>,
    /// The member of a system that is to blame.
    member: Option<Box<str>>,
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
    /// The guest ended first; `Guest::wait` says how.
    Ended,
    /// The guest's agent cannot serve: a share did not mount, or its channel was garbled.
    Agent,
    /// A trace or a command's output could not be written.
    Output,
    /// The reader of a command's output has gone: its writer failed with `BrokenPipe`.
    OutputClosed,
    /// The `StopToken` was used before the guest started.
    Stopped,
    /// A queue's other end has closed or died.
    PeerGone,
    /// A queue's memory breaks the layout's rules, or has another version or size.
    Corrupt,
    /// An outside process could not be started or followed.
    Process,
    /// The guest's kernel has oopsed or, in a strict guest, there is another finding.
    Finding,
    /// Tandem's Linux, a module or an initramfs could not be built.
    Build,
}

impl Error {
    /// The cause, for code to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

// For Tandem's own crates.
#[doc(hidden)]
impl Error {
    /// An error that has no other behind it.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), cause: None, member: None }
    }

    /// An option is out of range, or the options do not fit together.
    pub fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// A wait of `timeout` for `awaited` has run out.
    pub fn timed_out(timeout: Duration, awaited: impl fmt::Display) -> Self {
        Self::new(ErrorKind::TimedOut, format!("gave up after {timeout:?} waiting for {awaited}"))
    }

    /// Keeps `cause`, and has its text.
    pub fn from_cause(kind: ErrorKind, cause: impl Into<Box<Cause>>) -> Self {
        let cause: Arc<Cause> = cause.into().into();
        Self { kind, message: cause.to_string(), cause: Some(cause), member: None }
    }

    /// A guest's output could not be passed on.
    pub fn output(cause: std::io::Error) -> Self {
        let is_closed = cause.kind() == std::io::ErrorKind::BrokenPipe;
        Self::from_cause(if is_closed { ErrorKind::OutputClosed } else { ErrorKind::Output }, cause)
    }

    /// A bug has made one of Tandem's threads panic.
    pub fn panicked() -> Self {
        Self::new(ErrorKind::Host, "a thread of the VMM panicked; this is a bug in Tandem")
    }

    /// Keeps `cause`, which the text tells of already.
    pub fn with_cause(self, cause: impl Into<Box<Cause>>) -> Self {
        Self { cause: Some(cause.into().into()), ..self }
    }

    /// Puts what the error is about before its text, with a colon.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Records which member of a system is to blame.
    pub fn of_member(self, name: &str) -> Self {
        Self { member: Some(name.into()), ..self }
    }

    /// The name that [`Self::of_member`] has recorded.
    pub fn member(&self) -> Option<&str> {
        self.member.as_deref()
    }

    /// Adds `text`, such as advice, to the end.
    pub fn followed_by(self, text: impl fmt::Display) -> Self {
        Self { message: format!("{}{text}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message) == (other.kind, &other.message)
    }
}

impl Eq for Error {}

// The cause is never changed, so a panic cannot leave it half written.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl From<OsError> for Error {
    fn from(error: OsError) -> Self {
        Self::from_cause(ErrorKind::Host, error)
    }
}

impl From<SandboxError> for Error {
    fn from(error: SandboxError) -> Self {
        Self::from_cause(ErrorKind::Host, error)
    }
}

impl From<tandem_queue::Error> for Error {
    fn from(error: tandem_queue::Error) -> Self {
        use tandem_queue::Error::{BadRegion, PeerGone, TimedOut, TooLarge};
        let kind = match error {
            TimedOut => ErrorKind::TimedOut,
            PeerGone => ErrorKind::PeerGone,
            BadRegion | TooLarge { .. } => ErrorKind::Config,
            _ => ErrorKind::Corrupt,
        };
        Self::from_cause(kind, error)
    }
}

//! The ways in which joining or following a link can fail.

use tandem_os::OsError;
use tandem_spec::{ErrorKind, Side, Size};

use crate::limits::{MAX_PEERS, MAX_SHM_SIZE, MAX_VECTORS, MIN_SHM_SIZE};

/// Why an end could not join a link, or stay on it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say it.
pub enum Error {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error("refused: {0}")]
    Refused(#[from] Refusal),
    #[error(
        "shared memory of {} is not a power of two from {} to {}",
        Size(*.0), Size(MIN_SHM_SIZE), Size(MAX_SHM_SIZE)
    )]
    BadSize(u64),
    #[error("the path exists and is not a socket; remove it or choose another")]
    NotASocket,
    #[error("another program listens there")]
    InUse,
    #[error("the socket belongs to user {0}; both ends must run as the same user")]
    OtherUser(u32),
    #[error("the program that listens there is not a Tandem mailbox")]
    NotAMailbox,
    #[error("the program that listens there is an ivshmem server, not a mailbox; use --ivshmem")]
    IsIvshmem,
    #[error(
        "the program that listens there is a Tandem mailbox, not an ivshmem server; use --mbox-peer"
    )]
    IsAMailbox,
    #[error("the server speaks version {0} of the ivshmem protocol, and Tandem version 0")]
    IvshmemVersion(i64),
    #[error("an ivshmem peer has 1 to {MAX_VECTORS} vectors, not {0}")]
    BadVectors(u16),
    #[error("refused: the broker has {MAX_PEERS} peers, which is its limit")]
    BrokerFull,
    #[error("refused: the broker is out of file descriptors; raise its limit with `ulimit -n`")]
    BrokerOutOfDescriptors,
    #[error("the memory file has {}, not {}; remove it, or name no size", Size(*.file), Size(*.asked))]
    FileSizeDiffers { file: u64, asked: u64 },
    #[error("the peer speaks version {theirs} of the link protocol, and this end version {ours}")]
    Version { ours: u32, theirs: u32 },
    #[error("the program that listens there broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("gave up waiting for {0}")]
    Silent(&'static str),
    #[error("stopped while joining")]
    Stopped,
}

impl From<Error> for tandem_spec::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Refused(_) | Error::BrokerFull | Error::BrokerOutOfDescriptors => {
                ErrorKind::LinkRefused
            }
            Error::BadVectors(_) => ErrorKind::Config,
            Error::Stopped => ErrorKind::Stopped,
            _ => ErrorKind::Link,
        };
        Self::from_cause(kind, error)
    }
}

/// Why the end that was there first turned a newcomer away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)] // The messages say it.
pub enum Refusal {
    #[error("the link already has two ends")]
    Full,
    #[error("side {} is taken", .0.index())]
    SideTaken(Side),
    #[error("the link has {} of shared memory, but this end asks for {}", Size(*.link), Size(*.asked))]
    SizeDiffers { link: u64, asked: u64 },
}

use std::path::PathBuf;
use std::time::Instant;

use tandem_os::OsError;

/// Why a machine did not start, or could not go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options make no machine.
    #[error("{0}")]
    Config(String),
    /// The kernel or the initrd is of no use.
    #[error("cannot load the {role} {}: {problem}", path.display())]
    Input {
        /// "kernel" or "initrd".
        role: &'static str,
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// There is no KVM here, or none that can run this guest.
    #[error("{0}")]
    Kvm(String),
    /// A link could not be joined.
    #[error("{link}: {source}")]
    Link {
        /// Which.
        link: String,
        /// Why.
        source: tandem_link::Error,
    },
    /// The host refused a resource.
    #[error(transparent)]
    Host(#[from] OsError),
    /// A device or a thread failed during the run.
    #[error(transparent)]
    Failed(Box<dyn std::error::Error + Send + Sync>),
    /// The timeout passed during a join.
    #[error("the timeout passed while joining {link}")]
    TimedOut {
        /// Which.
        link: String,
    },
    /// A stop was requested during a join.
    #[error("stopped before the guest started")]
    Stopped,
}

impl Error {
    pub(crate) fn of_join(
        link: String,
        source: tandem_link::Error,
        deadline: Option<Instant>,
    ) -> Self {
        match source {
            tandem_link::Error::Stopped => Self::Stopped,
            tandem_link::Error::Silent(_) if deadline.is_some_and(|at| at <= Instant::now()) => {
                Self::TimedOut { link }
            }
            source => Self::Link { link, source },
        }
    }
}

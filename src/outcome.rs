use std::fmt;

use tandem_machine::Ending;

use crate::Error;

/// How a guest ended.
///
/// A guest that only halts its CPUs has not ended: an interrupt may still wake it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The guest switched itself off.
    PoweredOff,
    /// The guest asked for a reset. Tandem does not start it again.
    Reset,
    /// The guest's kernel panicked.
    Panicked,
    /// A vCPU met a fault that it could not deliver.
    TripleFault,
    /// The guest wrote this value to port 0xf4, QEMU's `isa-debug-exit`.
    DebugExit(u32),
    /// The [timeout](crate::Builder::timeout) passed.
    TimedOut,
    /// The host stopped it.
    Stopped,
    /// Tandem or the host failed.
    Failed(Error),
}

impl Outcome {
    pub(crate) fn from_machine(ending: Ending) -> Self {
        match ending {
            Ending::PowerOff => Self::PoweredOff,
            Ending::Reset => Self::Reset,
            Ending::Panic => Self::Panicked,
            Ending::TripleFault => Self::TripleFault,
            Ending::DebugExit(value) => Self::DebugExit(value),
            Ending::TimedOut => Self::TimedOut,
            Ending::Stopped => Self::Stopped,
            Ending::Failed(error) => Self::Failed(Error::from_machine(error)),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PoweredOff => "the guest powered off",
            Self::Reset => "the guest asked for a reset",
            Self::Panicked => "the guest's kernel panicked",
            Self::TripleFault => "the guest crashed with a triple fault",
            Self::TimedOut => "the timeout passed",
            Self::Stopped => "the guest was stopped",
            Self::DebugExit(value) => {
                return write!(f, "the guest wrote {value:#x} to the debug exit port");
            }
            Self::Failed(error) => return error.fmt(f),
        })
    }
}

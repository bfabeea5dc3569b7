//! A failed system call, with the step that it was part of.

use std::io;

/// The host refused something that Tandem cannot go on without.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {source}")]
pub struct OsError {
    /// What was tried, as a verb phrase.
    pub action: &'static str,
    /// The error from the system call.
    pub source: io::Error,
}

/// Names the step that a system call was part of.
pub trait Context<T> {
    /// `action` completes the sentence "cannot …".
    fn context(self, action: &'static str) -> Result<T, OsError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, OsError> {
        self.map_err(|source| OsError { action, source: source.into() })
    }
}

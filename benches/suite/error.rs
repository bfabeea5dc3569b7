//! The result type of the whole suite.

/// Errors are only ever printed, so any kind will do.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

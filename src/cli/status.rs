//! What a command returns.

/// A command's exit status, or the reason for status 125.
pub type CommandResult<T = u8> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

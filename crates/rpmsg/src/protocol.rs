//! Numbers that both ends must agree on.

/// The mailbox's channel whose DATA is the doorbell of all rings. C has it as `TANDEM_RPMSG_CHANNEL`.
pub const CHANNEL: u8 = 7;
/// The size of each buffer: a message's header and its payload.
pub const BUFFER_SIZE: usize = 512;
pub(crate) const HEADER_SIZE: usize = 16;
/// The most bytes that one message holds.
pub const LARGEST_MESSAGE: usize = BUFFER_SIZE - HEADER_SIZE;

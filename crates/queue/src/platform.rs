//! The interface between a queue and the system that it runs on.

/// What has happened to the link since the last [`Platform::collect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkNews {
    /// No peer has left, or the system cannot tell.
    Quiet,
    /// The peer has left, and nobody is there now.
    Lost,
    /// The peer has left, and another is there.
    Replaced,
}

/// What a queue needs of the system around it: one channel's doorbells, and a clock.
pub trait Platform {
    /// Nanoseconds since any fixed moment.
    fn now() -> u64;

    /// Interrupts the other end, after all earlier stores.
    fn ring(&mut self);

    /// Clears the pending doorbells, and reports what has happened to the link. It does not wait.
    fn collect(&mut self) -> LinkNews;

    /// Waits until one of `channels` has had a doorbell or lost its peer since its last
    /// [`collect`](Self::collect), or until [`now`](Self::now) reaches `deadline`, which is
    /// `u64::MAX` for never. It may return early. No other function waits.
    fn sleep<'a>(channels: impl Iterator<Item = &'a Self>, deadline: u64)
    where
        Self: 'a;
}

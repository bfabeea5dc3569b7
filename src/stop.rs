use std::sync::Arc;

use tandem_link::Signal;

use crate::Error;

/// Stops guests from any thread, even while they are still starting.
///
/// Give it to each with [`Builder::stop_token`](crate::Builder::stop_token). Clones are the same
/// token.
#[derive(Clone, Debug)]
pub struct StopToken(pub(crate) Arc<Signal>);

impl StopToken {
    /// A token that has not been used. Fails if the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        Signal::new().map(|signal| Self(Arc::new(signal))).map_err(Error::no_eventfd)
    }

    /// Stops every guest that has this token, now or later. Does not wait.
    pub fn stop(&self) {
        self.0.raise();
    }
}

use std::sync::Arc;

use tandem_os::EventFlag;

use crate::Error;

/// Stops guests from any thread, even while they are still starting.
///
/// Give it to each with [`Builder::stop_token`](crate::Builder::stop_token). Clones are the same
/// token.
#[derive(Clone, Debug)]
pub struct StopToken(pub(crate) Arc<EventFlag>);

impl StopToken {
    /// A token that has not been used. Fails if the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        Ok(Self(Arc::new(EventFlag::new()?)))
    }

    /// Stops every guest that has this token, now or later. Does not wait.
    pub fn stop(&self) {
        self.0.raise();
    }
}

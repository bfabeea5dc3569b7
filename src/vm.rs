//! One guest by itself, which nobody judges.

use tandem_spec::Error;

use crate::guest::{Builder, Guest, ONLY_GUEST, start_unjudged};

/// A [`Guest`] that runs by itself, or as half of a [`Pair`](crate::Pair).
pub type Vm = Guest;

impl Builder {
    /// Loads the kernel, joins the links and starts the guest.
    pub fn start(&self) -> Result<Vm, Error> {
        let [vm] = start_unjudged([(ONLY_GUEST, self.clone())])?;
        Ok(vm)
    }
}

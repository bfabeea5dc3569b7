//! One guest by itself: a system that has no other member, and that nobody judges.

use tandem_spec::Error;

use crate::guest::{Builder, Guest};
use crate::system::{ONLY_GUEST, System};

/// A [`Guest`] that runs by itself, or as half of a [`Pair`](crate::Pair).
pub type Vm = Guest;

impl Builder {
    /// Loads the kernel, joins the links and starts the guest.
    pub fn start(&self) -> Result<Vm, Error> {
        let [vm] = System::builder().guest(ONLY_GUEST, self.clone()).start_unjudged()?;
        Ok(vm)
    }
}

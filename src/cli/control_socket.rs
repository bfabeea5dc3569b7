//! The socket of `--control`, which a run serves, or relays into the emulated host.

use std::path::Path;

use tandem::Error;
use tandem_link::PrivateListener;

pub fn bind(path: &Path) -> Result<PrivateListener, Error> {
    PrivateListener::bind(path)
        .map_err(|error| Error::from(error).about(format!("control socket {}", path.display())))
}

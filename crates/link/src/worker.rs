use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_sandbox::Role;

/// A thread that something outside this process may keep blocked. Tell it to end, then drop this:
/// that joins it, or after three seconds leaves it behind.
pub struct Worker(Option<(JoinHandle<()>, Mutex<Receiver<()>>)>);

impl Worker {
    /// Starts `work`, confined to `role` if a sandbox is in force.
    pub fn spawn(name: &str, role: Role, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let (alive, gone) = mpsc::channel();
        let thread = tandem_sandbox::spawn(name, role, move || {
            work();
            drop(alive);
        })?;
        Ok(Self(Some((thread, Mutex::new(gone)))))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some((thread, gone)) = self.0.take() else { return };
        if gone.into_inner().recv_timeout(Duration::from_secs(3))
            == Err(RecvTimeoutError::Disconnected)
        {
            let _ = thread.join();
        }
    }
}

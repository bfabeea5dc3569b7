use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_sandbox::Role;

use crate::Signal;

/// How long a drop waits for a thread that something outside this process may keep blocked.
const PATIENCE: Duration = Duration::from_secs(3);

/// A thread that works until this is dropped. The drop joins it, or leaves it behind if it is stuck.
pub struct Worker {
    stop: Arc<Signal>,
    thread: Option<JoinHandle<()>>,
    gone: Mutex<Receiver<()>>,
}

impl Worker {
    /// Starts `work`, confined to `role` if a sandbox is in force. It must return once the signal
    /// that it is given is raised.
    pub fn spawn(
        name: &str,
        role: Role,
        work: impl FnOnce(&Signal) + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, (alive, gone)) = (Arc::new(Signal::new()?), mpsc::channel());
        let stopped = stop.clone();
        let thread = tandem_sandbox::spawn(name, role, move || {
            work(&stopped);
            drop(alive);
        })?;
        Ok(Self { stop, thread: Some(thread), gone: Mutex::new(gone) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.raise();
        if self.gone.get_mut().recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected) {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

//! A thread that runs until its owner drops it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_sandbox::Role;

use crate::error::{Context, OsError};
use crate::flag::EventFlag;

/// How long a drop waits for the thread. Another process may be able to keep it blocked for ever.
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);

/// A thread that works until this is dropped. The drop joins it, or leaves it behind if it is stuck.
pub struct Worker {
    stop: Arc<EventFlag>,
    thread: Option<JoinHandle<()>>,
    has_ended: Mutex<Receiver<()>>,
}

impl Worker {
    /// Starts `work`, confined to `role` if a sandbox is in force. It must return once the flag
    /// that it is given is raised.
    pub fn spawn(
        name: &str,
        role: Role,
        work: impl FnOnce(&EventFlag) + Send + 'static,
    ) -> Result<Self, OsError> {
        let (stop, (alive, has_ended)) = (Arc::new(EventFlag::new()?), mpsc::channel());
        let stopped = stop.clone();
        let thread = tandem_sandbox::spawn(name, role, move || {
            work(&stopped);
            drop(alive);
        })
        .context("start a thread")?;
        Ok(Self { stop, thread: Some(thread), has_ended: Mutex::new(has_ended) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop.raise();
        if self.has_ended.get_mut().recv_timeout(JOIN_TIMEOUT)
            == Err(RecvTimeoutError::Disconnected)
        {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

//! The queue's two implementations against each other and against a model, and its host end.

mod c_end;
mod ends;
mod host;
mod model;
#[path = "../support/slow_server.rs"]
mod slow_server;
mod stress;

/// It only turns a hang into a failure.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

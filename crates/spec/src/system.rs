//! A whole system.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::guest::{Expectations, GuestSpec};
use crate::link::LinkSpec;
use crate::values::de;

/// Guests, the links between them, and outside processes, each with its name and in the user's order.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SystemSpec {
    /// The one deadline, counted from the start.
    #[serde(deserialize_with = "de::duration")]
    pub timeout: Option<Duration>,
    /// The seed of all guests' faults.
    #[serde(deserialize_with = "de::seed")]
    pub seed: Option<u64>,
    /// The guests.
    #[serde(skip)]
    pub guests: Vec<(String, GuestSpec)>,
    /// The links.
    #[serde(skip)]
    pub links: Vec<(String, LinkSpec)>,
    /// The outside processes.
    #[serde(skip)]
    pub processes: Vec<(String, ProcessSpec)>,
}

/// A program that is started and ended with a system.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProcessSpec {
    /// The program and its arguments. `{link.NAME}` stands for the socket of that link.
    #[serde(deserialize_with = "de::list")]
    pub command: Vec<OsString>,
    /// Where it runs; by default in Tandem's own working folder.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
    /// What makes it pass or fail.
    #[serde(skip)]
    pub expectations: Expectations,
}

//! What a row measures.

use std::fmt;
use std::str::FromStr;

use tandem::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// A doorbell and an interrupt each way.
    Interrupts(Mode),
    /// A message each way through the adaptive queue.
    Queue,
    /// A word each way in shared memory: the least that any queue can take.
    Poll,
}

impl Path {
    /// The default rows. Only the probe gets a queue row, because another guest may not support it.
    pub fn usual(is_probe: bool) -> Vec<Self> {
        let modes = [Mode::Simple, Mode::Receive, Mode::Both].map(Self::Interrupts);
        modes.into_iter().chain(is_probe.then_some(Self::Queue)).collect()
    }

    /// The mode to run the link in.
    pub fn mode(self) -> Mode {
        if let Self::Interrupts(mode) = self { mode } else { Mode::default() }
    }

    /// What to add to the guests' command lines.
    pub fn argument(self) -> String {
        if let Self::Interrupts(_) = self {
            String::new()
        } else {
            format!(" pingpong_path={self}")
        }
    }
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "queue" => Ok(Self::Queue),
            "poll" => Ok(Self::Poll),
            _ => text
                .parse()
                .map(Self::Interrupts)
                .map_err(|_| format!("{text:?} is not simple, receive, both, queue or poll")),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupts(mode) => mode.fmt(f),
            Self::Queue => f.write_str("queue"),
            Self::Poll => f.write_str("poll"),
        }
    }
}

//! The three ways that an interrupt can take.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

/// The way that interrupts take at one end of a link. Any two modes work together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Sending and receiving both pass through the VMM. The device has one MSI-X vector.
    Simple = 1,
    /// Sending passes through the VMM; receiving stays in the kernel (irqfd).
    Receive = 2,
    /// Both stay in the kernel (ioeventfd and irqfd).
    #[default]
    Both = 3,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simple => "simple",
            Self::Receive => "receive",
            Self::Both => "both",
        })
    }
}

impl FromStr for Mode {
    type Err = String;

    /// Takes the numbers and the spelling of the QEMU design too.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "simple" | "1" => Ok(Self::Simple),
            "receive" | "recieve" | "2" => Ok(Self::Receive),
            "both" | "3" => Ok(Self::Both),
            _ => Err(format!("no mode is called {text:?}; use simple, receive or both")),
        }
    }
}

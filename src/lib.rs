//! Tandem boots guests directly on KVM and links them through a PCI mailbox with MSI-X
//! interrupts and shared memory.
//!
//! ```no_run
//! use std::time::Duration;
//! use tandem::{Link, Mode, Vm};
//!
//! let link = Link::socket("mbox.sock").mode(Mode::Both);
//! let vm = Vm::builder("bzImage").link(link).timeout(Duration::from_secs(60)).start()?;
//! std::io::copy(&mut vm.console(), &mut std::io::stdout())?;
//! println!("{}", vm.wait());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The library never exits the process, prints, or touches the terminal.
//!
//! # The one signal
//!
//! Tandem sends `SIGRTMIN + 7` to its own vCPU threads to get them out of the guest. If the
//! program has no handler for that signal, starting a guest installs one that does nothing.

mod builder;
mod console;
mod error;
mod host;
mod link;
mod outcome;
mod stop;
mod vm;

pub use builder::Builder;
pub use console::Console;
pub use error::{Error, ErrorKind};
pub use host::{Capability, Host, Virtualization};
pub use link::{Link, Side};
pub use outcome::Outcome;
pub use stop::StopToken;
pub use tandem_devices::mailbox::{MailboxStats, Mode};
pub use vm::{Stats, Vm};

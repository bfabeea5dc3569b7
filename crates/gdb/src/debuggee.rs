//! What the stub needs of the processor that it serves.

use std::path::PathBuf;
use std::sync::Arc;

use tandem_machine::{Boot, DebugSupport, Stops};
use tandem_postmortem::LazyImage;

/// A processor across its boots.
pub trait Debuggee: Send {
    /// Calls `work` with the current boot, if there is one.
    fn visit_boot(&self, work: &mut dyn FnMut(&Boot));
    /// Stops this processor, and whatever is to stop with it.
    fn hold(&self);
    /// Lets this processor run, and the others unless another debugger holds them.
    fn release(&self);
    /// Ends the run.
    fn kill(&self);
    /// The status with which the guest has ended.
    fn exit_status(&self) -> u8;
    /// The answer to `monitor COMMAND`, if that is a command about links.
    fn monitor(&self, command: &str) -> Option<Vec<String>>;
    /// Tells the user of Tandem. `text` follows the processor's name.
    fn say(&self, text: &str);
}

/// What stays the same for all its boots.
pub struct Setup {
    /// The queue in which each boot reports its stops.
    pub stops: Arc<Stops>,
    /// What the host can do.
    pub support: DebugSupport,
    /// Its ELF file.
    pub image: Arc<LazyImage>,
    /// The path of that file, if it has one.
    pub symbols: Option<PathBuf>,
    /// Linux's own scripts for gdb, if its build has them.
    pub scripts: Option<PathBuf>,
    /// Whether the ELF file is in memory before the first instruction. A bzImage unpacks it later.
    pub is_loaded_at_start: bool,
    /// Whether it runs Linux. A breakpoint in memory is a port access, which would fault in a Linux
    /// program, so those get debug registers.
    pub is_linux: bool,
}

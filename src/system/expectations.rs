//! The settings by which a system judges a guest.

use std::ffi::OsStr;
use std::time::Duration;

use crate::guest::Builder;

/// How a [`System`](crate::System) judges the guest. [`start`](Self::start) refuses a guest that
/// has one of these, since nobody would judge it.
impl Builder {
    /// Runs this shell command once the system's guests are ready. The guest passes if it exits
    /// with 0. If the guest restarts meanwhile, the command runs again.
    pub fn exec(mut self, command: impl AsRef<OsStr>) -> Self {
        self.spec.exec = Some(command.as_ref().into());
        self
    }

    /// Whether that command reads this process's standard input. By default it has none.
    pub fn stdin(mut self, is_passed: bool) -> Self {
        self.spec.stdin = is_passed;
        self
    }

    /// How long the guest may run before it can take that command; 60 seconds by default. A strict
    /// system also waits this long to check a quiet kernel that is still booting.
    pub fn boot_timeout(mut self, timeout: Duration) -> Self {
        self.spec.boot_timeout = Some(timeout);
        self
    }

    /// The guest passes only when a line of its console or of its command matches `regex`. Each
    /// call adds one that must match.
    pub fn expect(mut self, regex: impl Into<String>) -> Self {
        self.spec.expectations.expect.push(regex.into());
        self
    }

    /// The guest fails when such a line matches `regex`. Each call adds one.
    pub fn fail_on(mut self, regex: impl Into<String>) -> Self {
        self.spec.expectations.fail_on.push(regex.into());
        self
    }

    /// The guest passes only if it, or its command, ends with this
    /// [status](crate::Outcome::exit_status).
    pub fn expect_status(mut self, status: u8) -> Self {
        self.spec.expectations.expect_status = Some(status);
        self
    }
}

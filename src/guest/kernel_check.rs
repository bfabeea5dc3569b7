//! Asking a guest for its findings, and having its kernel checked at the end of a test.

use std::time::Duration;

use tandem_findings::{Findings, QUIET};
use tandem_spec::{Error, ErrorKind, Finding, FindingKind, TestResult};

use super::findings::{KernelWatch, finding_error};
use super::{Guest, State};
use crate::stop::{deadline_after, has_passed};

/// How long a kernel may take over its last check. The debug kernel scans all its memory twice.
const CHECK_LIMIT: Duration = Duration::from_secs(30);
const DEBUG_CHECK_LIMIT: Duration = Duration::from_secs(300);

impl Guest {
    /// What has been found in the kernel's log or by the [checker](crate::Builder::check) so far,
    /// over all boots. Allowed findings are here too.
    pub fn findings(&self) -> Vec<Finding> {
        self.shared.watch.read(|it| it.ledger.findings().cloned().collect())
    }

    /// The cases that the guest has reported in TAP. Those in the kernel's log, such as KUnit's,
    /// are here after [`check_kernel`](Self::check_kernel) or the end of their boot.
    pub fn test_results(&self) -> Vec<TestResult> {
        self.shared.watch.read(|it| it.ledger.tests().to_vec())
    }

    /// Makes the checks that end a test: lets the kernel finish deferred work, reads the rest of its
    /// log and its taint, looks for leaks on the debug kernel, and fails a TAP plan that is still open.
    ///
    /// The error is of the kind [`Finding`](ErrorKind::Finding) if a finding fails the guest, and
    /// neither this nor [`run`](Self::run) has returned it before.
    pub fn check_kernel(&self, timeout: Duration) -> Result<(), Error> {
        self.ask_for_check(timeout).map_err(|error| self.with_console(error))?;
        self.shared.watch.change(Findings::finish_tests);
        self.shared.watch.take_new_failure(false)
    }

    /// The same for a system that is about to pass. A kernel that should answer and does not is a
    /// finding. One that is paused, or has no agent, is not asked.
    pub(crate) fn check_at_end(&self, boot_limit: Duration) {
        self.await_hidden_log(boot_limit);
        let watch = &self.shared.watch;
        let (is_debug_kernel, has_agent) = watch.read(|it| (it.is_debug_kernel(), it.has_agent()));
        let limit = if is_debug_kernel { DEBUG_CHECK_LIMIT } else { CHECK_LIMIT };
        if has_agent && self.state() == State::Running {
            match self.ask_for_check(limit) {
                Err(error) if error.kind() == ErrorKind::TimedOut => watch.add(
                    FindingKind::Stall,
                    format!("the kernel gave no answer within {limit:?} at the end of the run"),
                ),
                Err(error) if error.kind() == ErrorKind::Agent => watch.add_unchecked(error),
                _ => {}
            }
        }
        watch.change(Findings::finish_tests);
    }

    /// That check, for a test after which the system is restored. It fails also at a finding that has
    /// been returned before.
    #[doc(hidden)]
    pub fn check_as_at_end(&self, boot_limit: Duration) -> Result<(), Error> {
        let watch = &self.shared.watch;
        if self.has_agent() {
            self.check_at_end(boot_limit);
        }
        let failure = watch.failure().as_ref().map(finding_error);
        failure.or(watch.set_up_problem()).map_or(Ok(()), Err)
    }

    /// Waits for the agent of a strict guest that is still booting, unless its console shows the
    /// log. Until then, a warning of a driver that has started would go unseen.
    fn await_hidden_log(&self, limit: Duration) {
        let (watch, deadline) = (&self.shared.watch, deadline_after(limit));
        let is_hidden = || watch.read(|it| it.ledger.is_strict() && !it.sees_log());
        while is_hidden() && self.state() == State::Running {
            if has_passed(deadline) {
                return watch.add_unchecked(format!(
                    "its console hides the log, and no agent has answered within {limit:?}; \
                    boot it without `quiet` or a low `loglevel`, or with Tandem's init"
                ));
            }
            // The wait is short, since the console may begin to show the log meanwhile.
            match self.await_agent(deadline_after(QUIET), limit) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                _ => return,
            }
        }
    }

    pub(crate) fn kernel_watch(&self) -> &KernelWatch {
        &self.shared.watch
    }

    fn ask_for_check(&self, timeout: Duration) -> Result<(), Error> {
        let deadline = deadline_after(timeout);
        self.with_agent("the check of the kernel", deadline, timeout, |agent| agent.check(deadline))
    }
}

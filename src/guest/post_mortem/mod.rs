//! What a guest leaves behind when it crashes or hangs: a report, and perhaps a core file.

mod core_file;
mod last_state;

use std::path::PathBuf;

use core_file::CoreFile;
use last_state::LastState;
use tandem_machine::Boot;
use tandem_postmortem::boot_log;
use tandem_spec::{Error, GuestSpec, Outcome};

use super::Guest;
use super::builder::Builder;
use super::diagnostics::is_crash;
use super::group::Processor;
use super::limits::Limits;
use super::remote::Remote;
use super::rendezvous::Rendezvous;
use super::shared::{AGENT_HANDOVER, Shared};

impl Builder {
    /// Writes an ELF core file beside each [post-mortem](crate::Guest::post_mortem). The start empties it.
    pub fn core(mut self, path: impl Into<PathBuf>) -> Self {
        self.spec.core = Some(path.into());
        self
    }
}

impl Guest {
    /// Where each vCPU was and what waited on each link, if the guest has crashed or timed out, or
    /// was stopped because another of its system had. It is there once the guest has ended, and is
    /// written for people.
    pub fn post_mortem(&self) -> Option<String> {
        self.shared.post_mortem.get().cloned()
    }

    /// What a quiet boot has kept off the console, once the guest has failed.
    #[doc(hidden)]
    pub fn boot_log(&self) -> &[String] {
        self.shared.boot_log.as_ref().and_then(|log| log.get()).map_or(&[], Vec::as_slice)
    }
}

/// When a guest gets a post-mortem, and where its core goes.
pub(super) struct PostMortem {
    core: Option<CoreFile>,
    /// A crash or a timeout with this status is a pass, and needs no post-mortem.
    expected_status: Option<u8>,
}

/// What was taken from a guest as it stopped, and is still to be described.
pub(super) struct Draft<'a> {
    shared: &'a Shared,
    limits: &'a Limits,
    boot: Option<&'a Boot>,
    outcome: &'a Outcome,
    core: Option<&'a CoreFile>,
    /// `None` if the guest gets no post-mortem.
    last_state: Option<LastState>,
    of_remotes: Vec<String>,
}

impl PostMortem {
    pub(super) fn new(spec: &GuestSpec) -> Result<Self, Error> {
        let core = spec.core.as_ref().map(|path| CoreFile::create(path, spec)).transpose()?;
        Ok(Self { core, expected_status: spec.expectations.expect_status })
    }

    /// Call when the guest's last boot has stopped, and before its remote processors do.
    pub(super) fn begin<'a>(
        &'a self,
        shared: &'a Shared,
        limits: &'a Limits,
        boot: Option<&'a Boot>,
        outcome: &'a Outcome,
    ) -> Draft<'a> {
        let (rendezvous, mut last_state, mut of_remotes) =
            (&limits.group.rendezvous, None, Vec::new());
        if let Some(boot) = boot.filter(|_| self.is_wanted(limits, outcome)) {
            last_state = Some(LastState::take(&shared.instruments.diagnostics, boot));
            of_remotes.extend(shared.remotes.iter().flat_map(|it| describe_remote(it, rendezvous)));
        }
        rendezvous.count_stopped_guest(last_state.iter().flat_map(LastState::idle_ends));
        Draft { shared, limits, boot, outcome, core: self.core.as_ref(), last_state, of_remotes }
    }

    fn is_wanted(&self, limits: &Limits, outcome: &Outcome) -> bool {
        let is_stopped_for_one =
            || limits.is_past_deadline() || limits.group.rendezvous.wants_post_mortems();
        let has_failed = is_crash(outcome)
            || *outcome == Outcome::TimedOut
            || *outcome == Outcome::Stopped && is_stopped_for_one();
        has_failed && self.expected_status != Some(outcome.exit_status())
    }
}

impl Draft<'_> {
    /// Leaves the boot log and the post-mortem with the guest. It reads the symbols, which is slow.
    pub(super) fn finish(self) {
        let Self { shared, limits, boot: Some(boot), outcome, .. } = self else { return };
        if let Some(log) = &shared.boot_log
            && (self.last_state.is_some() || *outcome != Outcome::Stopped || !has_greeted(shared))
        {
            log.get_or_init(|| boot_log(&boot.memory(), &boot.memory().ranges()));
        }
        let Some(last_state) = self.last_state else { return };
        let (diagnostics, rendezvous) = (&shared.instruments.diagnostics, &limits.group.rendezvous);
        if limits.is_past_system_deadline() {
            rendezvous.await_stopped_guests();
        }
        let mut lines = last_state.describe(diagnostics, boot, outcome, rendezvous);
        lines.extend(self.of_remotes);
        lines.extend(self.core.map(|core| core.write(diagnostics, boot, &last_state)));
        shared.post_mortem.get_or_init(|| lines.join("\n"));
    }
}

fn has_greeted(shared: &Shared) -> bool {
    let agent = shared.progress.lock().agent.clone();
    agent.is_some_and(|agent| agent.try_lock_for(AGENT_HANDOVER).is_some_and(|it| it.has_greeted()))
}

/// Where `remote` is while it still runs.
fn describe_remote(remote: &Remote, rendezvous: &Rendezvous) -> Vec<String> {
    let (diagnostics, mut lines) = (&remote.instruments.diagnostics, Vec::new());
    remote.visit_boot(&mut |boot| {
        let last_state = LastState::take(diagnostics, boot);
        lines = last_state.describe(diagnostics, boot, &Outcome::Stopped, rendezvous);
    });
    let named = |line: String| {
        if line.starts_with(' ') { line } else { format!("{}{line}", diagnostics.prefix) }
    };
    lines.into_iter().map(named).collect()
}

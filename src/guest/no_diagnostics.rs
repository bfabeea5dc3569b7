//! Takes the place of `diagnostics/` in a build without that feature. Only the trace watches a link.

use std::sync::Arc;

use tandem_devices::observer::{Observer, Observers};
use tandem_link::End;
use tandem_link::ivshmem::Client;
use tandem_machine::{Boot, BootPlan, Hooks};
use tandem_os::EventFlag;
use tandem_spec::{Error, Outcome, RemoteprocSpec};
use tandem_trace::Row;

use super::builder::Builder;
use super::findings::KernelWatch;

pub(super) struct Diagnostics;

impl Diagnostics {
    /// There is nothing to refuse, since the builder lacks the methods that ask for diagnostics.
    pub(super) fn new(
        _: &Builder,
        _: &BootPlan,
        _: Option<(&str, &RemoteprocSpec)>,
        _: Vec<String>,
        _: &Arc<KernelWatch>,
        _: &Arc<EventFlag>,
    ) -> Result<Self, Error> {
        Ok(Self)
    }

    pub(super) fn begin_boot(&self) {}

    pub(super) fn watch_mailbox(
        &self,
        _: String,
        _: &End,
        row: Option<Row>,
        _: Option<&Self>,
    ) -> Observers {
        trace_into(row)
    }

    pub(super) fn watch_ivshmem(&self, _: String, _: &Client, row: Option<Row>) -> Observers {
        trace_into(row)
    }

    pub(super) fn hooks(&self) -> Hooks {
        Hooks::default()
    }

    pub(super) fn describe_crash(&self, _: &Boot, _: &Outcome) -> Vec<String> {
        Vec::new()
    }

    pub(super) fn check_end(&self, _: &Boot, _: &Outcome) {}
}

fn trace_into(row: Option<Row>) -> Observers {
    let observer = row.map(|row| Arc::new(move |step| row.step(step)) as Observer);
    Observers { observer, disturber: None }
}

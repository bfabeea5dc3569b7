//! The checker, the faults and the symbols of one processor, over all its boots.

mod link_watch;

mod injection;

use std::fs::File;
use std::sync::Arc;

pub(super) use injection::Faults;
#[cfg(feature = "system")]
pub(crate) use injection::{FaultHistory, MOST_LISTED};
pub(super) use link_watch::LinkHistory;
use link_watch::{LinkWatch, take_mistakes_of_access};
use parking_lot::Mutex;
use tandem_checker::{Mistake, Rings};
use tandem_devices::observer::{Disturber, Observer, Observers};
use tandem_faults::Target;
use tandem_link::ivshmem::Client;
use tandem_link::{End, SharedMemory};
use tandem_machine::{AccessHook, Activity, Boot, BootPlan, Gate, Hooks, Stops, VcpuView};
use tandem_os::EventFlag;
use tandem_postmortem::{AddressSpace, LazyImage, LinkView, backtrace, describe_vcpus};
use tandem_rpmsg::Role;
use tandem_spec::{Error, ErrorKind, Outcome, RemoteprocSpec};
use tandem_trace::Row;

use super::builder::{Builder, vmlinux_beside};
use super::findings::KernelWatch;

pub(super) struct Diagnostics {
    /// What its findings begin with. A guest's own need no name.
    pub(super) prefix: String,
    pub(super) image: Arc<LazyImage>,
    /// With a debugger.
    pub(super) stops: Option<Arc<Stops>>,
    pub(super) faults: Option<Arc<Faults>>,
    /// Those of the current boot, in the order of their slots.
    pub(super) links: Mutex<Vec<Arc<LinkWatch>>>,
    /// With the checker, where its findings go.
    checked_into: Option<Arc<KernelWatch>>,
    is_traced: bool,
    /// Its part in rpmsg, if that is known before it runs.
    role: Option<Role>,
    gate: Arc<Gate>,
}

impl Diagnostics {
    /// Those of the guest, or of `remote` with its name. Faults choose among the processor's `links` by
    /// name, and raise `restart` to restart the guest.
    pub(super) fn new(
        guest: &Builder,
        plan: &BootPlan,
        remote: Option<(&str, &RemoteprocSpec)>,
        links: Vec<String>,
        watch: &Arc<KernelWatch>,
        restart: &Arc<EventFlag>,
    ) -> Result<Self, Error> {
        let (spec, gate) = (&guest.spec, Arc::<Gate>::default());
        // Neither file is sure to be what runs: Linux can load other firmware, and a vmlinux can be stale.
        let image =
            match remote.map_or_else(|| vmlinux_beside(spec), |it| Some(it.1.firmware.clone())) {
                Some(path) => LazyImage::new(File::open(path).ok(), false),
                None => LazyImage::new(plan.image().and_then(|it| it.try_clone().ok()), true),
            };
        let (name, gdb, role) = match remote {
            Some((name, remote)) => (Some(name), &remote.gdb, Some(Role::Remote)),
            None => (None, &spec.gdb, plan.is_linux().then_some(Role::Host)),
        };
        let faults = spec.fault_rules.is_active().then(|| {
            let has_ivshmem = remote.is_none() && !guest.all_links().ivshmem.is_empty();
            let guest = guest.attachments.name.clone();
            let target = Target { guest, remote: name.map(String::from), links };
            Faults::new(target, &spec.fault_rules, has_ivshmem, (gate.clone(), restart.clone()))
        });
        Ok(Self {
            prefix: name.map(|name| format!("remote processor {name}, ")).unwrap_or_default(),
            image: Arc::new(image),
            stops: gdb.as_ref().map(|_| Stops::new()).transpose()?.map(Arc::new),
            faults: faults.transpose()?.map(Arc::new),
            links: Mutex::default(),
            checked_into: spec.finding_rules.check.then(|| watch.clone()),
            is_traced: guest.attachments.trace.is_some(),
            role,
            gate,
        })
    }

    /// Call before the links of a new boot are watched.
    pub(super) fn begin_boot(&self) {
        self.links.lock().clear();
        self.gate.end_stall();
    }

    /// On a remote processor's link, the firmware of `remote` says where the resource table is.
    pub(super) fn watch_mailbox(
        &self,
        name: String,
        end: &End,
        row: Option<Row>,
        remote: Option<&Self>,
    ) -> Observers {
        let rings = self.is_observing().then(|| {
            let table =
                remote.and_then(|it| it.image.unchecked().resource_table()?.try_into().ok());
            Rings::new(end.memory().bytes().len(), table, self.role)
        });
        self.watch(name, end.memory(), u16::from(end.side().index() != 0), row, rings)
    }

    pub(super) fn watch_ivshmem(
        &self,
        name: String,
        client: &Client,
        row: Option<Row>,
    ) -> Observers {
        self.watch(name, client.memory(), client.id(), row, None)
    }

    pub(super) fn hooks(self: &Arc<Self>) -> Hooks {
        let this = self.clone();
        let after_access: AccessHook = Arc::new(move |registers, memory| {
            for mistake in take_mistakes_of_access() {
                let place = registers().map(|registers| {
                    let space = AddressSpace::new(&memory, &registers);
                    backtrace(&this.image.of(&space), &space, &registers)
                });
                this.report(mistake, place.unwrap_or_default());
            }
        });
        let after_access = Some(after_access).filter(|_| self.checked_into.is_some());
        Hooks {
            stops: self.stops.clone(),
            after_access,
            gate: self.gate.clone(),
            ..Hooks::default()
        }
    }

    /// Where the vCPUs of `boot` were, if `outcome` is a crash.
    pub(super) fn describe_crash(&self, boot: &Boot, outcome: &Outcome) -> Vec<String> {
        if !is_crash(outcome) {
            return Vec::new();
        }
        let crashed = boot.crashed_vcpu().map(|vcpu| (vcpu, outcome));
        describe_vcpus(&self.image, &boot.memory(), &boot.vcpus(), crashed)
    }

    /// Each link of `boot` with its device's state.
    pub(super) fn link_views(&self, boot: &Boot) -> Vec<(Arc<LinkWatch>, LinkView)> {
        let mailboxes = boot.mailboxes().iter().map(|it| LinkView::of_mailbox(it));
        let views = mailboxes.chain(boot.ivshmem().iter().map(|it| LinkView::of_ivshmem(it)));
        let links = self.links.lock().clone();
        links.into_iter().zip(views).collect()
    }

    /// The checker's last look at a boot that has ended with `outcome`.
    pub(super) fn check_end(&self, boot: &Boot, outcome: &Outcome) {
        // A guest that has crashed could not finish its work, so what it has left is no mistake.
        if self.checked_into.is_none()
            || matches!(outcome, Outcome::Panicked | Outcome::TripleFault | Outcome::Failed(_))
        {
            return;
        }
        let (memory, vcpus) = (boot.memory(), boot.vcpus());
        let is_halted = are_halted(&vcpus);
        for (link, view) in self.link_views(boot) {
            let is_at_rest = match outcome {
                // A guest that is still booting halts too, but its driver has not enabled MSI-X.
                Outcome::Stopped => is_halted && view.control.msix_enabled,
                Outcome::TimedOut => is_halted,
                _ => true,
            };
            for mistake in link.last_mistakes(&view, is_at_rest) {
                self.report(mistake, describe_vcpus(&self.image, &memory, &vcpus, None));
            }
        }
    }

    fn report(&self, Mistake { kind, message, detail }: Mistake, place: Vec<String>) {
        if let Some(watch) = &self.checked_into {
            watch.add_mistake(
                kind,
                format!("{}{message}", self.prefix),
                detail.into_iter().chain(place).collect(),
            );
        }
    }

    pub(super) fn is_observing(&self) -> bool {
        self.is_traced
            || self.checked_into.is_some()
            || self.stops.is_some()
            || self.faults.is_some()
    }

    fn watch(
        &self,
        name: String,
        memory: &Arc<SharedMemory>,
        side: u16,
        row: Option<Row>,
        rings: Option<Rings>,
    ) -> Observers {
        let (memory, is_checked, state) =
            (memory.clone(), self.checked_into.is_some(), LinkHistory::new(rings));
        let watch = Arc::new(LinkWatch { name, memory, side, row, is_checked, state });
        let mut links = self.links.lock();
        let slot = links.len();
        links.push(watch.clone());
        let disturber = self.faults.clone().map(|faults| {
            let watch = watch.clone();
            Arc::new(move |source| faults.disturb(slot, source, &*watch)) as Disturber
        });
        let faults = self.faults.clone();
        let observer: Observer = Arc::new(move |step| {
            watch.see(step);
            faults.iter().for_each(|faults| faults.see_step(slot, step, &*watch));
        });
        Observers { observer: self.is_observing().then_some(observer), disturber }
    }
}

/// Whether a boot that has ended with `outcome` has crashed.
pub(super) fn is_crash(outcome: &Outcome) -> bool {
    match outcome {
        // KVM also gives up on a guest that jumps out of its memory.
        Outcome::Failed(error) => error.kind() == ErrorKind::Kvm,
        other => matches!(other, Outcome::Panicked | Outcome::TripleFault),
    }
}

/// Whether no vCPU runs instructions.
pub(super) fn are_halted(vcpus: &[Option<VcpuView>]) -> bool {
    vcpus.iter().flatten().all(|it| it.activity != Activity::Running)
}

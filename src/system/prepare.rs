//! From a description to a system that is checked, and can be started any number of times.

use std::sync::Arc;
use std::time::Instant;

use tandem_os::EventFlag;
use tandem_sandbox::Grant;
use tandem_spec::{Error, GuestSpec};

#[cfg(feature = "boot-cache")]
use super::boot_cache::BootCache;
use super::builder::SystemBuilder;
use super::check::{Part, check};
use super::process::{Helper, HelperKind};
use super::wiring::{Wired, Wiring};
use crate::guest::{Builder, Group, Links, PreparedGuest, Trace, equip_guests};

/// A system that is checked, and whose helper for outside processes is there. What is left of its
/// start can be done in a sandbox.
pub struct PreparedSystem {
    pub(super) builder: SystemBuilder,
    pub(super) helper: Option<Arc<Helper>>,
    #[cfg(feature = "boot-cache")]
    pub(super) boot_cache: Option<BootCache>,
}

impl SystemBuilder {
    /// For a process that will confine itself before the start. Call it while the process has one
    /// thread: if the system has outside processes, it forks a helper that stays free to run them.
    #[doc(hidden)]
    pub fn prepare_for_sandbox(self) -> Result<PreparedSystem, Error> {
        self.prepare(HelperKind::Forked)
    }

    /// Finds what is wrong with the description and its files, and then builds what its guests lack.
    #[cfg(feature = "linux")]
    #[doc(hidden)]
    pub fn complete(mut self, progress: &dyn tandem_linux::Progress) -> Result<Self, Error> {
        check(&self.spec)?;
        crate::guest::build_missing_files(&mut self.spec.guests, progress)?;
        Ok(self)
    }

    pub(super) fn prepare(mut self, kind: HelperKind) -> Result<PreparedSystem, Error> {
        check(&self.spec)?;
        let processes = &self.spec.processes;
        let helper =
            if processes.is_empty() { None } else { Some(Helper::start(processes, kind)?.into()) };
        // This comes after the fork, so that the helper inherits no socket for gdb.
        let seed = equip_guests(&mut self.spec.guests, &mut self.attachments, self.spec.seed)?;
        self.spec.seed = Some(seed);
        Ok(PreparedSystem {
            #[cfg(feature = "boot-cache")]
            boot_cache: match &self.boot_cache {
                (Some(folder), limit) => Some(BootCache::open(folder, limit.unwrap_or(2 << 30))?),
                _ => None,
            },
            builder: self,
            helper,
        })
    }
}

impl PreparedSystem {
    /// As [`SystemBuilder::trace`]. A trace has a thread, so it cannot be made before the fork.
    pub fn trace(&mut self, trace: &Trace) {
        self.builder.trace = Some(trace.clone());
    }

    pub(crate) fn grants(&self) -> impl Iterator<Item = Grant> {
        let guests = 0..self.builder.spec.guests.len();
        let mut grants =
            Vec::from_iter(guests.flat_map(|it| self.guest(it, Links::default()).grants()));
        grants.extend(self.wiring().grants());
        #[cfg(feature = "boot-cache")]
        grants.extend(self.boot_cache.as_ref().map(BootCache::grant));
        grants.into_iter()
    }

    /// The same system, for runs of which nothing is shown or written.
    pub(super) fn silenced(&self) -> Self {
        let mut builder = self.builder.clone();
        (builder.output, builder.on_finding, builder.notice, builder.trace) = Default::default();
        builder.attachments.iter_mut().for_each(|it| it.trace = None);
        builder.spec.guests.iter_mut().for_each(|(_, guest)| guest.core = None);
        Self {
            builder,
            helper: self.helper.clone(),
            #[cfg(feature = "boot-cache")]
            boot_cache: None,
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.builder.stop.as_ref().is_some_and(|token| token.reason().is_some())
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring::new(&self.builder.spec, self.helper.as_ref().map(|helper| helper.folder()))
    }

    /// The `index`th guest, with the system's `links` before its own.
    fn guest(&self, index: usize, mut links: Links) -> Builder {
        let mut attachments = self.builder.attachments[index].clone();
        links.mailboxes.append(&mut attachments.links.mailboxes);
        links.ivshmem.append(&mut attachments.links.ivshmem);
        attachments.links = links;
        attachments.trace = attachments.trace.or(self.builder.trace.clone());
        Builder { spec: self.builder.spec.guests[index].1.clone(), attachments }
    }

    pub(super) fn prepare_guests(
        &self,
        group: &Arc<Group>,
        deadline: Option<Instant>,
        stops: &[Arc<EventFlag>],
        adjust: impl Fn(usize, &mut GuestSpec),
    ) -> Result<(Wired, Vec<PreparedGuest>), Error> {
        let (wired, ends) = self.wiring().connect()?;
        let prepare = |(index, links): (usize, Links)| {
            let name = &self.builder.spec.guests[index].0;
            let blame = |error| Part::Guest.blame(name, error);
            let mut guest = self.guest(index, links);
            adjust(index, &mut guest.spec);
            PreparedGuest::new(&guest, group, deadline, stops).map_err(blame)
        };
        Ok((wired, ends.into_iter().enumerate().map(prepare).collect::<Result<_, _>>()?))
    }
}

//! Faults, for the library's users.

use std::time::Instant;

use tandem_spec::{Error, Fault, FaultRules, FaultSpec, GuestSpec, RemoteprocSpec};

use super::Guest;
use super::builder::Builder;
use super::diagnostics::Faults;
use super::life::PreparedGuest;
use super::shared::Shared;
use crate::spelling::unknown;

/// Disturbing the guest's links. Its events then pass through the VMM, whatever the mode.
impl Builder {
    /// Adds a fault, such as `"drop,channel=0,at=3".parse()?`.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.spec.fault_rules.fault.push(fault);
        self
    }

    /// Delays, merges and reorders events and stalls the vCPUs at random, as a correct driver must bear.
    pub fn chaos(mut self, is_on: bool) -> Self {
        self.spec.fault_rules.chaos = is_on;
        self
    }

    /// The number from which all random choices of faults follow; a random one by default. The guests
    /// of a system have the same.
    pub fn seed(mut self, seed: u64) -> Self {
        self.spec.fault_rules.seed = Some(seed);
        self
    }
}

impl Guest {
    /// The first few thousand [faults](Builder::fault) that have struck the guest and its remote
    /// processors, in order. Each would strike at that one event again.
    pub fn faults(&self) -> Vec<Fault> {
        self.faults_with_times().into_iter().map(|(_, fault)| fault).collect()
    }

    pub(crate) fn faults_with_times(&self) -> Vec<(Instant, Fault)> {
        let mut struck = Vec::from_iter(self.shared.all_faults().flat_map(|it| it.struck()));
        struck.sort_by_key(|(time, _)| *time);
        struck
    }

    /// The [seed](Builder::seed) of its faults, if any is left to chance.
    pub fn seed(&self) -> Option<u64> {
        self.shared.all_faults().find_map(|faults| faults.seed())
    }

    /// Changes the faults of the guest and of its remote processors, if it was started with any.
    pub(crate) fn change_faults(&self, change: &dyn Fn(&mut FaultRules)) {
        self.shared.all_faults().for_each(|faults| faults.change_rules(change));
    }
}

impl PreparedGuest {
    /// As [`Guest::change_faults`].
    pub(crate) fn change_faults(&self, change: &dyn Fn(&mut FaultRules)) {
        self.shared.all_faults().for_each(|faults| faults.change_rules(change));
    }
}

impl Shared {
    /// Those of the guest, and then those of its remote processors.
    pub(super) fn all_faults(&self) -> impl Iterator<Item = &Faults> {
        let remotes = self.remotes.iter().map(|remote| &remote.instruments);
        [&self.instruments]
            .into_iter()
            .chain(remotes)
            .filter_map(|it| it.diagnostics.faults.as_deref())
    }
}

/// Refuses a fault that is meant for nobody. Its link is looked for when the guest's are known.
pub(super) fn check_faults(
    name: &str,
    guest: &GuestSpec,
    all: &[(String, GuestSpec)],
) -> Result<(), Error> {
    let (guests, remotes) = (all.iter().map(|it| &*it.0), RemoteprocSpec::names(&guest.remoteproc));
    for fault in &guest.fault_rules.fault {
        let why = match &fault.0 {
            FaultSpec { guest: Some(other), .. } if !guests.clone().any(|it| it == other) => {
                unknown("guest", other, guests.clone())
            }
            FaultSpec { guest: Some(other), .. } if other != name => continue,
            FaultSpec { remote: Some(remote), .. } if !remotes.contains(remote) => {
                unknown("remote processor", remote, remotes.iter().map(String::as_str))
            }
            it if it.corrupts() && all.iter().any(|(_, it)| it.finding_rules.check) => {
                "the checker would blame the damage on a guest; leave out `check`".into()
            }
            _ => continue,
        };
        return Err(Error::config(format!("fault {fault}: {why}")));
    }
    Ok(())
}

//! The two ways around the VMM. The rule for both: an eventfd is wired exactly while it is live.

use std::sync::Arc;

use tandem_link::Signal;

use crate::host::{Host, Msi, Result, Route, Trap};

/// A signal that interrupts the guest directly while it is live, and is held otherwise.
pub(crate) struct Irqfd {
    signal: Arc<Signal>,
    route: Route,
    /// The route outlives a detach: masking by removing it would lose signals.
    routed_to: Option<Msi>,
    attached: bool,
}

impl Irqfd {
    pub(crate) fn new(host: &dyn Host, signal: Arc<Signal>) -> Self {
        Self { signal, route: host.new_route(), routed_to: None, attached: false }
    }

    /// Goes live with `msi`, or holds with `None`. Either is in force on return.
    pub(crate) fn update(&mut self, host: &dyn Host, msi: Option<Msi>) -> Result {
        if let Some(new) = msi.filter(|_| msi != self.routed_to) {
            host.set_route(self.route, new)?;
            self.routed_to = msi;
        }
        match (self.attached, msi.is_some()) {
            (false, true) => {
                host.attach(self.route, &self.signal)?;
                // Attaching fired what was held but left the count, which would fire again.
                self.signal.take();
            }
            (true, false) => host.detach(self.route, &self.signal)?,
            _ => {}
        }
        self.attached = msi.is_some();
        Ok(())
    }
}

/// The guest writes that a device has bound to eventfds.
#[derive(Default)]
pub(crate) struct Ioeventfds(Vec<(Trap, Arc<Signal>)>);

impl Ioeventfds {
    /// Binds and unbinds until exactly `wanted` is bound. In between, writes reach the device.
    pub(crate) fn update(&mut self, host: &dyn Host, wanted: Vec<(Trap, Arc<Signal>)>) -> Result {
        let has = |list: &[(Trap, Arc<Signal>)], (trap, signal): &(Trap, Arc<Signal>)| {
            list.iter().any(|other| other.0 == *trap && Arc::ptr_eq(&other.1, signal))
        };
        for (trap, signal) in self.0.extract_if(.., |bound| !has(&wanted, bound)) {
            host.unbind(trap, &signal)?;
        }
        for binding in wanted {
            if !has(&self.0, &binding) {
                host.bind(binding.0, &binding.1)?;
                self.0.push(binding);
            }
        }
        Ok(())
    }
}

//! The two ways around the VMM. The rule for both: an eventfd is wired exactly while it is live.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use tandem_os::EventFlag;

use crate::host::{Host, Msi, Result, Route, Trap};

/// A signal that interrupts the guest directly while it is live, and is held otherwise.
pub(crate) struct Irqfd {
    signal: Arc<EventFlag>,
    route: Route,
    /// The route outlives a detach: masking by removing it would lose signals.
    routed_to: Option<Msi>,
    attached: bool,
}

impl Irqfd {
    pub(crate) fn new(host: &dyn Host, signal: Arc<EventFlag>) -> Self {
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
pub(crate) struct Ioeventfds(Bindings);

pub(crate) type Bindings = BTreeMap<Trap, Arc<EventFlag>>;

impl Ioeventfds {
    /// Binds and unbinds until exactly `wanted` is bound. In between, writes reach the device.
    pub(crate) fn update(&mut self, host: &dyn Host, wanted: Bindings) -> Result {
        let is_stale = |trap: &Trap, bound: &mut Arc<EventFlag>| {
            !wanted.get(trap).is_some_and(|it| Arc::ptr_eq(it, bound))
        };
        for (trap, signal) in self.0.extract_if(.., is_stale) {
            host.unbind(trap, &signal)?;
        }
        for (trap, signal) in wanted {
            if let Entry::Vacant(unbound) = self.0.entry(trap) {
                host.bind(trap, &signal)?;
                unbound.insert(signal);
            }
        }
        Ok(())
    }
}

//! A VM as its devices see it: interrupt routes, ioeventfds, mappings and power.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use kvm_bindings::{
    KVM_CAP_HALT_POLL, KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_clock_data, kvm_enable_cap,
    kvm_irq_routing_entry, kvm_irq_routing_msi, kvm_msi,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VcpuFd, VmFd};
use parking_lot::Mutex;
use tandem_devices::host::{Interrupts, Mapper, Msi, Power, Result, Route, Space, Trap, Traps};
use tandem_devices::ram::Ram;
use tandem_link::SharedMemory;
use tandem_os::{Context, EventFlag};
use tandem_spec::{Error, Outcome, Tuning};

use super::hooks::Hooks;
use super::irqfd::Attacher;
use super::kick::Waker;
use super::pacer::Pacer;
use super::saved_ram::RamSaver;
use super::slots::Slots;
use crate::arch::{self, Platform};
use crate::memory;
use crate::status::BootStatus;

// A guest tells a device of its crash. The thread of its vCPU takes that from here, since a debugger
// may want to see the crash before the boot ends.
thread_local!(static CRASH: Cell<Option<Outcome>> = const { Cell::new(None) });

pub(crate) struct Vm {
    pub(crate) slots: Arc<Slots>,
    pub(crate) ram_saver: RamSaver,
    routes: Mutex<BTreeMap<Route, Msi>>,
    next_route: AtomicU32,
    attacher: Attacher,
    pacer: Pacer,
    pub(super) boot_cpu: Waker,
    pub(super) status: Arc<BootStatus>,
    pub(super) kvm: Arc<Kvm>,
    pub(crate) hooks: Hooks,
    pub(crate) crashed_vcpu: OnceLock<usize>,
}

impl Vm {
    pub(crate) fn new(
        kvm: &Arc<Kvm>,
        ram: Ram,
        status: Arc<BootStatus>,
        hooks: Hooks,
    ) -> Result<Self> {
        let fd = loop {
            match kvm.create_vm() {
                // Any signal to this thread, a profiler's say, interrupts the call.
                Err(error) if error.errno() == nix::libc::EINTR => {}
                result => break result.context("create a VM")?,
            }
        };
        let slots = Arc::new(Slots::new(fd, ram)?);
        let (routes, boot_cpu) = Default::default();
        let (attacher, next_route) =
            (Attacher::new(Route(arch::LEGACY_LINES))?, (arch::LEGACY_LINES + 1).into());
        Ok(Self {
            ram_saver: RamSaver::new(slots.clone()),
            slots,
            routes,
            next_route,
            attacher,
            pacer: Pacer::new(!arch::expedites_detaches(kvm)),
            boot_cpu,
            status,
            kvm: kvm.clone(),
            hooks,
            crashed_vcpu: OnceLock::new(),
        })
    }

    fn fd(&self) -> &VmFd {
        &self.slots.fd
    }

    pub(crate) fn ram(&self) -> &Ram {
        &self.slots.ram
    }

    /// Gives the VM its local APICs, and returns vCPUs that are ready to run.
    pub(crate) fn create_vcpus(
        &self,
        platform: &Platform,
        tuning: &Tuning,
    ) -> std::result::Result<Vec<VcpuFd>, Error> {
        platform.create_chips(&self.kvm, self.fd(), tuning)?;
        platform.create_vcpus(self.fd(), self.ram(), tuning)
    }

    pub(crate) fn set_halt_poll(&self, nanoseconds: u32) -> Result {
        let args = [nanoseconds.into(), 0, 0, 0];
        let cap = kvm_enable_cap { cap: KVM_CAP_HALT_POLL, args, ..Default::default() };
        self.fd().enable_cap(&cap).context("set the halt-polling time")
    }

    /// The time of kvmclock, in nanoseconds.
    pub(crate) fn clock(&self) -> Result<u64> {
        Ok(self.fd().get_clock().context("read a guest's clock")?.clock)
    }

    pub(crate) fn set_clock(&self, clock: u64) -> Result {
        let data = kvm_clock_data { clock, ..Default::default() };
        self.fd().set_clock(&data).context("set a guest's clock")
    }

    /// The crash that a device has seen in the access that this thread has just served.
    pub(super) fn take_crash(&self) -> Option<Outcome> {
        CRASH.take()
    }

    fn set_routes(&self, changes: impl IntoIterator<Item = (Route, Msi)>) -> Result {
        let mut routes = self.routes.lock();
        let is_new = |&(route, msi): &_| routes.insert(route, msi) != Some(msi);
        if changes.into_iter().filter(is_new).count() == 0 {
            return Ok(());
        }
        // The call replaces the whole table.
        let entries = Vec::from_iter(routes.iter().map(|(&Route(gsi), msi)| {
            let (address_lo, address_hi) = halves(msi.address);
            let mut entry =
                kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
            entry.u.msi = kvm_irq_routing_msi {
                address_lo,
                address_hi,
                data: msi.data,
                ..Default::default()
            };
            entry
        }));
        let action = "route an interrupt";
        let table =
            KvmIrqRouting::from_entries(&entries).map_err(io::Error::other).context(action)?;
        self.pacer.pace(|| self.fd().set_gsi_routing(&table)).context(action)
    }
}

impl Mapper for Vm {
    fn map(&self, address: u64, memory: &Arc<SharedMemory>) -> Result {
        self.slots.map(address, memory)
    }

    fn unmap(&self, address: u64) -> Result {
        self.slots.unmap(address)
    }

    fn discard(&self, address: u64, length: usize) -> usize {
        let discarded = memory::discard(self.ram(), address, length);
        self.ram_saver.log_discarded(address, discarded);
        discarded
    }
}

fn halves(address: u64) -> (u32, u32) {
    let [a, b, c, d, e, f, g, h] = address.to_le_bytes();
    (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]))
}

impl Interrupts for Vm {
    fn send(&self, msi: Msi) {
        let (address_lo, address_hi) = halves(msi.address);
        // It fails when the guest has named a CPU that is not there, which hardware ignores too.
        let _ = self.fd().signal_msi(kvm_msi {
            address_lo,
            address_hi,
            data: msi.data,
            ..Default::default()
        });
    }

    fn wake_boot_cpu(&self) {
        self.boot_cpu.wake();
    }

    fn new_route(&self) -> Route {
        Route(self.next_route.fetch_add(1, Ordering::Relaxed))
    }

    fn set_route(&self, route: Route, msi: Msi) -> Result {
        self.set_routes([(route, msi)])
    }

    fn attach(&self, irqfds: &[(Route, Msi, &EventFlag)]) -> Result {
        self.set_routes(irqfds.iter().map(|&(route, msi, _)| (route, msi)))?;
        self.attacher.attach(self.fd(), &self.hooks.gate, &self.pacer, irqfds)
    }

    fn attach_raised(&self, route: Route, msi: Msi, signal: &EventFlag) -> Result {
        self.set_route(route, msi)?;
        self.fd().register_irqfd(signal.eventfd(), route.0).context("attach an irqfd")
    }

    fn detach(&self, route: Route, signal: &EventFlag) -> Result {
        let detach = || self.fd().unregister_irqfd(signal.eventfd(), route.0);
        self.pacer.pace(detach).context("detach an irqfd")
    }
}

fn address_of(trap: Trap) -> IoEventAddress {
    match trap.space {
        Space::Ports => IoEventAddress::Pio(trap.address),
        Space::Memory => IoEventAddress::Mmio(trap.address),
    }
}

impl Traps for Vm {
    fn bind(&self, trap: Trap, signal: &EventFlag) -> Result {
        match trap.value {
            Some(value) => self.fd().register_ioevent(signal.eventfd(), &address_of(trap), value),
            None => self.fd().register_ioevent(signal.eventfd(), &address_of(trap), NoDatamatch),
        }
        .context("bind an ioeventfd")
    }

    fn unbind(&self, trap: Trap, signal: &EventFlag) -> Result {
        match trap.value {
            Some(value) => self.fd().unregister_ioevent(signal.eventfd(), &address_of(trap), value),
            None => self.fd().unregister_ioevent(signal.eventfd(), &address_of(trap), NoDatamatch),
        }
        .context("unbind an ioeventfd")
    }
}

impl Power for Vm {
    fn shut_down(&self, why: Outcome) {
        match arch::detect_panic_reset(why, self.ram()) {
            Outcome::Panicked => CRASH.set(Some(Outcome::Panicked)),
            other => self.status.end(other),
        }
    }
}

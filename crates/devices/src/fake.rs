//! A host that records what devices ask of it, and insists on the rules that KVM has.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_link::{SharedMemory, Signal};

use crate::host::*;

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) sent: Vec<Msi>,
    pub(crate) routes: BTreeMap<Route, Msi>,
    pub(crate) attached: Vec<Route>,
    /// With the address of each one's signal.
    pub(crate) traps: Vec<(Trap, usize)>,
    pub(crate) mapped: Vec<u64>,
    next_route: u32,
}

#[derive(Default)]
pub(crate) struct FakeHost(pub(crate) Mutex<Record>);

fn remove<T: PartialEq>(list: &mut Vec<T>, item: &T) -> Result {
    list.remove(list.iter().position(|other| other == item).expect("it was never added"));
    Ok(())
}

impl Interrupts for FakeHost {
    fn send(&self, msi: Msi) {
        self.0.lock().sent.push(msi);
    }

    fn pulse(&self, _line: u32) {}

    fn new_route(&self) -> Route {
        let mut record = self.0.lock();
        record.next_route += 1;
        Route(record.next_route)
    }

    fn set_route(&self, route: Route, msi: Msi) -> Result {
        self.0.lock().routes.insert(route, msi);
        Ok(())
    }

    fn attach(&self, route: Route, signal: &Signal) -> Result {
        let mut record = self.0.lock();
        assert!(!record.attached.contains(&route));
        record.attached.push(route);
        let msi = record.routes[&route];
        record.sent.extend(signal.is_raised().then_some(msi));
        Ok(())
    }

    fn detach(&self, route: Route, _signal: &Signal) -> Result {
        remove(&mut self.0.lock().attached, &route)
    }
}

impl Traps for FakeHost {
    fn bind(&self, trap: Trap, signal: &Signal) -> Result {
        let traps = &mut self.0.lock().traps;
        assert!(traps.iter().all(|(it, _)| (it.space, it.address) != (trap.space, trap.address)));
        traps.push((trap, std::ptr::from_ref(signal).addr()));
        Ok(())
    }

    fn unbind(&self, trap: Trap, signal: &Signal) -> Result {
        remove(&mut self.0.lock().traps, &(trap, std::ptr::from_ref(signal).addr()))
    }
}

impl Mapper for FakeHost {
    fn map(&self, address: u64, _memory: &Arc<SharedMemory>) -> Result {
        self.0.lock().mapped.push(address);
        Ok(())
    }

    fn unmap(&self, address: u64) -> Result {
        remove(&mut self.0.lock().mapped, &address)
    }

    fn discard(&self, _address: u64, length: usize) -> usize {
        length
    }
}

impl Power for FakeHost {
    fn shut_down(&self, why: Shutdown) {
        panic!("a device ended the run: {why:?}");
    }
}

/// A loop that never gets to run.
pub(crate) struct StalledLoop;

impl EventLoop for StalledLoop {
    fn watch(&mut self, _signal: Arc<Signal>, _handler: Box<dyn FnMut() + Send>) -> Result {
        Ok(())
    }

    fn remote(&self) -> Box<dyn EventLoop + Send> {
        Box::new(Self)
    }
}

//! What a vCPU does at an exit.

use kvm_ioctls::VcpuExit;
use tandem_devices::bus::{Bus, Space};
use tandem_devices::host::Result;

use crate::Ending;
use crate::run::Counters;

#[derive(Debug)]
pub(super) enum Next {
    Resume,
    /// The exit does not tell a wide port access from a string of narrow ones; the vCPU does.
    Ports,
    End(Ending),
    /// KVM cannot go on with this guest, for this reason.
    Stuck(String),
}

pub(super) fn handle(exit: VcpuExit, bus: &Bus, counters: &Counters) -> Result<Next> {
    Ok(match exit {
        VcpuExit::MmioWrite(address, data) => {
            counters.mmio_exits.count();
            bus.write(Space::Memory, address, data)?;
            Next::Resume
        }
        VcpuExit::MmioRead(address, data) => {
            counters.mmio_exits.count();
            bus.read(Space::Memory, address, data)?;
            Next::Resume
        }
        VcpuExit::IoIn(..) | VcpuExit::IoOut(..) => {
            counters.port_exits.count();
            Next::Ports
        }
        VcpuExit::Intr => Next::Resume,
        VcpuExit::Shutdown => Next::End(Ending::TripleFault),
        VcpuExit::InternalError => Next::Stuck("it could not emulate an instruction".into()),
        VcpuExit::FailEntry(reason, _) => {
            Next::Stuck(format!("the CPU refused entry ({reason:#x})"))
        }
        other => Next::Stuck(format!("unexpected exit {other:?}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_where_nothing_is_reads_all_ones_and_counts() {
        let (bus, counters, mut data) = (Bus::default(), Counters::default(), [0; 4]);
        let next = handle(VcpuExit::MmioRead(u64::MAX, &mut data), &bus, &counters).unwrap();
        assert!(matches!(next, Next::Resume));
        assert_eq!((data, counters.mmio_exits.get()), ([0xff; 4], 1));
    }

    #[test]
    fn an_exit_that_nobody_asked_for_ends_the_run_by_name() {
        let next = handle(VcpuExit::Nmi, &Bus::default(), &Counters::default()).unwrap();
        assert!(matches!(next, Next::Stuck(why) if why.contains("Nmi")));
    }
}

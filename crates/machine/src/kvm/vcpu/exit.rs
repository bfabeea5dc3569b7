//! What a vCPU does at an exit.

use kvm_bindings::kvm_debug_exit_arch;
use kvm_ioctls::VcpuExit;
use nix::libc::{EAGAIN, EFAULT, EHWPOISON, EINTR};
use tandem_devices::bus::Bus;
use tandem_devices::host::{Result, Space};
use tandem_os::Context;
use tandem_spec::Outcome;

use crate::status::Counters;

#[derive(Debug)]
pub(super) enum Next {
    /// KVM_RUN returned for a signal, for `immediate_exit`, or because an interrupt can go in now.
    Interrupted,
    /// The vCPU has not been started, and something other than a start has woken it.
    NotStarted,
    /// A device has served an access to memory.
    Accessed,
    /// A single step is done, or a debug register has fired.
    Debug(kvm_debug_exit_arch),
    /// The local APIC has ended this level-triggered interrupt.
    EndOfInterrupt(u8),
    /// The host could not give the guest a page of its memory.
    Unbacked,
    /// A port access. Only `kvm_run` tells a wide one from a string of narrow ones.
    Ports,
    Crashed(Outcome),
    /// KVM cannot go on with this guest, for this reason.
    Stuck(String),
}

/// `exit` is what KVM_RUN returned.
pub(super) fn handle(
    exit: std::result::Result<VcpuExit, kvm_ioctls::Error>,
    bus: &Bus,
    counters: &Counters,
) -> Result<Next> {
    match exit.as_ref().map_err(|error| error.errno()) {
        Err(EINTR) => return Ok(Next::Interrupted),
        Err(EAGAIN) => return Ok(Next::NotStarted),
        Err(EFAULT | EHWPOISON) | Ok(VcpuExit::MemoryFault { .. }) => return Ok(Next::Unbacked),
        _ => {}
    }
    Ok(match exit.context("run a vCPU")? {
        VcpuExit::MmioWrite(address, data) => {
            counters.mmio_exits.count();
            bus.write(Space::Memory, address, data)?;
            Next::Accessed
        }
        VcpuExit::MmioRead(address, data) => {
            counters.mmio_exits.count();
            bus.read(Space::Memory, address, data)?;
            Next::Accessed
        }
        VcpuExit::IoIn(..) | VcpuExit::IoOut(..) => {
            counters.port_exits.count();
            Next::Ports
        }
        VcpuExit::Intr | VcpuExit::IrqWindowOpen => Next::Interrupted,
        VcpuExit::IoapicEoi(vector) => Next::EndOfInterrupt(vector),
        VcpuExit::Debug(exit) => Next::Debug(exit),
        VcpuExit::Shutdown => Next::Crashed(Outcome::TripleFault),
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
        let next = handle(Ok(VcpuExit::MmioRead(u64::MAX, &mut data)), &bus, &counters).unwrap();
        assert!(matches!(next, Next::Accessed));
        assert_eq!((data, counters.mmio_exits.get()), ([0xff; 4], 1));
    }

    #[test]
    fn an_exit_that_nobody_asked_for_ends_the_run_by_name() {
        let next = handle(Ok(VcpuExit::Nmi), &Bus::default(), &Counters::default()).unwrap();
        assert!(matches!(next, Next::Stuck(why) if why.contains("Nmi")));
    }
}

//! One thread for each vCPU, and what it does at an exit.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::libc::{EAGAIN, EINTR};
use tandem_devices::bus::{Bus, Space};
use tandem_devices::host::{Doing, Result};

use super::kick;
use crate::run::{Counters, Run};
use crate::x86::halt_guard;
use crate::{Ending, x86};

/// Each with a channel that closes when the thread is done.
#[derive(Default)]
pub(crate) struct VcpuThreads(Vec<(JoinHandle<()>, mpsc::Receiver<()>)>);

impl VcpuThreads {
    pub(crate) fn spawn(&mut self, mut vcpu: VcpuFd, bus: Arc<Bus>, run: Arc<Run>) -> Result {
        kick::install()?;
        let (alive, done) = mpsc::channel();
        let thread = std::thread::Builder::new().name(format!("tandem-vcpu{}", self.0.len()));
        let thread = thread.spawn(move || {
            run.guard(|| run_vcpu(&mut vcpu, &bus, &run).unwrap_or_else(|error| run.end(error)));
            drop(alive);
        });
        self.0.push((thread.doing("start a vCPU's thread")?, done));
        Ok(())
    }

    /// Call once the run is over.
    pub(crate) fn join(self) {
        self.0.iter().for_each(|(thread, _)| kick::kick(thread));
        for (thread, done) in self.0 {
            // One kick may come just before KVM_RUN, or before a write that a peer has blocked.
            while done.recv_timeout(Duration::from_millis(2))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                kick::kick(&thread);
            }
            let _ = thread.join();
        }
    }
}

fn run_vcpu(vcpu: &mut VcpuFd, bus: &Bus, run: &Run) -> Result {
    kick::allow_on_this_thread()?;
    let guard = halt_guard::period().map(kick::Ticker::start).transpose()?;
    while !run.is_over() {
        let exit = match vcpu.run() {
            Err(error) if matches!(error.errno(), EINTR | EAGAIN) => {
                if guard.is_some() {
                    halt_guard::wake(vcpu)?;
                }
                continue;
            }
            exit => exit.doing("run a vCPU")?,
        };
        match handle(exit, bus, &run.counters)? {
            Next::Resume => {}
            Next::Ports => x86::serve_ports(vcpu, bus)?,
            Next::End(ending) => run.end(ending),
            Next::Stuck(why) => run.end(x86::cannot_run(vcpu, &why)),
        }
    }
    Ok(())
}

#[derive(Debug)]
enum Next {
    Resume,
    /// The exit does not tell a wide port access from a string of narrow ones; the vCPU does.
    Ports,
    End(Ending),
    /// KVM cannot go on with this guest, for this reason.
    Stuck(String),
}

fn handle(exit: VcpuExit, bus: &Bus, counters: &Counters) -> Result<Next> {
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

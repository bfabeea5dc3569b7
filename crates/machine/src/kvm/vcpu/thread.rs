//! What a vCPU's thread does: it runs the guest, serves its exits, and carries out commands.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};

use kvm_ioctls::{Kvm, VcpuFd};
use tandem_devices::bus::Bus;
use tandem_devices::host::Result;
use tandem_spec::Outcome;

use super::exit::{self, Next};
use super::{Answer, Command, Request};
use crate::arch::{self, Registers, VcpuState};
use crate::kvm::gate::Pass;
use crate::kvm::kick;
use crate::status::BootStatus;

pub(super) struct VcpuThread<'a> {
    pub(super) fd: VcpuFd,
    pub(super) kvm: Arc<Kvm>,
    pub(super) bus: Arc<Bus>,
    pub(super) status: &'a BootStatus,
    pub(super) pass: Pass,
    pub(super) is_paused: bool,
}

impl VcpuThread<'_> {
    /// Returns when the boot is over.
    pub(super) fn run(mut self, requests: &Receiver<Request>) -> Result {
        kick::allow_on_this_thread()?;
        let wake_timer = arch::wake_period().map(kick::Ticker::start).transpose()?;
        // While a step is under way, this is where its answer goes.
        let mut step: Option<Sender<Answer>> = None;
        while !self.status.is_over() {
            let request = if self.is_paused && step.is_none() {
                requests.recv().map_err(|_| TryRecvError::Disconnected)
            } else {
                requests.try_recv()
            };
            match request {
                Err(TryRecvError::Disconnected) => break,
                Ok((command, reply)) => {
                    self.finish_access()?;
                    if step.take().is_some() {
                        arch::set_single_step(&self.fd, false)?;
                    }
                    match self.obey(command).unwrap_or_else(|error| Some(Answer::Failed(error))) {
                        // Whoever asked may have given up.
                        Some(answer) => _ = reply.send(answer),
                        None => step = Some(reply),
                    }
                }
                Err(TryRecvError::Empty) if self.enter_guest()? => {
                    // An instruction that exits to a device is the step, once its access is done.
                    if let Some(reply) = step.take() {
                        self.finish_access()?;
                        arch::set_single_step(&self.fd, false)?;
                        let _ = reply.send(Answer::Done);
                    }
                }
                Err(TryRecvError::Empty) if wake_timer.is_some() => arch::wake(&self.fd)?,
                Err(TryRecvError::Empty) => {}
            }
        }
        Ok(())
    }

    /// Returns `None` for a step, which is answered when the instruction has run.
    fn obey(&mut self, command: Command) -> Result<Option<Answer>> {
        match command {
            Command::Pause => {
                self.is_paused = true;
                arch::announce_pause(&self.fd);
            }
            Command::Resume => self.is_paused = false,
            Command::ReadRegisters => {
                return Ok(Some(Answer::Registers(Registers::read(&self.fd)?.into())));
            }
            Command::WriteRegisters(registers) => registers.write(&self.fd)?,
            Command::Step => {
                self.is_paused = true;
                return arch::set_single_step(&self.fd, true).map(|()| None);
            }
            Command::Save => {
                return Ok(Some(Answer::Saved(VcpuState::save(&self.kvm, &self.fd)?.into())));
            }
            Command::Restore(state) => state.restore(&self.fd)?,
        }
        Ok(Some(Answer::Done))
    }

    /// Runs the guest until its next exit. Returns false if a signal or a closed gate came first.
    fn enter_guest(&mut self) -> Result<bool> {
        let fd = &mut self.fd;
        let Some(exit) = self.pass.enter(move || fd.run()) else { return Ok(false) };
        let next = exit::handle(exit, &self.bus, &self.status.counters)?;
        self.complete(next)
    }

    /// After an exit for a device, KVM completes the instruction only in the next KVM_RUN: until
    /// then, a load has not reached its register. With `immediate_exit`, KVM_RUN does that and
    /// returns before the guest runs on. One instruction can take several exits.
    fn finish_access(&mut self) -> Result {
        self.fd.set_kvm_immediate_exit(1);
        while !self.status.is_over() {
            let next = exit::handle(self.fd.run(), &self.bus, &self.status.counters)?;
            if !self.complete(next)? {
                break;
            }
        }
        self.fd.set_kvm_immediate_exit(0);
        Ok(())
    }

    /// Does the part of an exit that needs the vCPU itself. Returns false if there was no exit.
    fn complete(&mut self, next: Next) -> Result<bool> {
        match next {
            Next::Interrupted => return Ok(false),
            Next::Resume => {}
            Next::Ports => arch::serve_ports(&mut self.fd, &self.bus)?,
            Next::End(outcome) => self.status.end(outcome),
            Next::Stuck(why) => self.status.end(Outcome::Failed(arch::cannot_run(&self.fd, &why))),
        }
        Ok(true)
    }
}

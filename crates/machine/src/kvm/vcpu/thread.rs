//! What a vCPU's thread does: it runs the guest, serves its exits, and carries out commands.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use tandem_devices::host::Result;
use tandem_spec::{Error, ErrorKind, Outcome};

use super::exit::{self, Next};
use super::{Answer, Command, Request};
use crate::arch::{self, VcpuDevices, VcpuState, VcpuView};
use crate::debug::{Motion, Stop, Watch};
use crate::kvm::gate::Pass;
use crate::kvm::kick;
use crate::kvm::physical::PhysicalMemory;
use crate::kvm::vm::Vm;

/// With an NMI pending, KVM does not let a vCPU that has not been started sleep. It then looks for
/// its start this often.
const START_POLL: Duration = Duration::from_millis(5);

const UNBACKED: &str = "the host can no longer back the guest's memory: it has run out of pages, \
                        or a file that is mapped into the guest was changed";

pub(super) struct VcpuThread<'a> {
    fd: &'a mut VcpuFd,
    index: usize,
    vm: &'a Vm,
    devices: VcpuDevices,
    pass: Pass,
    is_paused: bool,
    /// Whether KVM has been given a vector of the PIC since the guest's last exit.
    has_queued_interrupt: bool,
    /// How many times in a row KVM has said that the vCPU is not started. A real start says so once.
    false_starts: u8,
    /// What a debugger has asked for. Without one, the vCPU continues and watches nothing.
    motion: Motion,
    watches: Vec<Watch>,
    /// What the debugger is to hear of when the current instruction is done.
    stop: Option<Stop>,
}

impl<'a> VcpuThread<'a> {
    /// Call on the vCPU's thread.
    pub(super) fn new(
        fd: &'a mut VcpuFd,
        index: usize,
        vm: &'a Vm,
        devices: VcpuDevices,
        is_paused: bool,
    ) -> Self {
        Self {
            fd,
            index,
            vm,
            devices,
            pass: vm.hooks.gate.admit_this_thread(),
            is_paused,
            has_queued_interrupt: false,
            false_starts: 0,
            motion: if vm.hooks.stops.is_some() { Motion::Stay } else { Motion::Continue },
            watches: Vec::new(),
            stop: None,
        }
    }

    /// Returns when the boot is over.
    pub(super) fn run(mut self, requests: &Receiver<Request>) -> Result {
        kick::allow_on_this_thread()?;
        let wake_timer = arch::wake_period().map(kick::repeat).transpose()?;
        let waker = (self.index == 0).then_some(&self.vm.boot_cpu);
        let _wakeable = waker.map(|it| it.aim_at_this_thread(self.fd)).transpose()?;
        while !self.vm.status.is_over() {
            let request = if self.is_paused
                || self.motion == Motion::Stay
                || self.vm.hooks.is_held.load(SeqCst)
            {
                requests.recv().map_err(|_| TryRecvError::Disconnected)
            } else if let Some(time) =
                self.vm.hooks.gate.stall_left().or((self.false_starts > 1).then_some(START_POLL))
            {
                requests.recv_timeout(time).map_err(|_| TryRecvError::Empty)
            } else {
                requests.try_recv()
            };
            match request {
                Err(TryRecvError::Disconnected) => break,
                Ok((command, reply)) => {
                    if matches!(command, Command::Pause) {
                        self.let_queued_interrupt_in()?;
                    }
                    self.finish_access()?;
                    self.report_stop()?;
                    // Whoever asked may have given up.
                    let _ = reply.send(self.obey(command).unwrap_or_else(Answer::Failed));
                }
                Err(TryRecvError::Empty) if self.enter_guest()? => {
                    // An instruction that exits to a device is the step, once its access is done.
                    if self.motion == Motion::Step {
                        self.stop.get_or_insert(Stop::Stepped);
                    }
                    self.report_stop()?;
                }
                Err(TryRecvError::Empty) if wake_timer.is_some() => arch::wake(self.fd)?,
                Err(TryRecvError::Empty) => {}
            }
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<Answer> {
        match command {
            Command::Pause => {
                self.is_paused = true;
                arch::announce_pause(self.fd);
            }
            Command::CheckHold => arch::announce_pause(self.fd),
            Command::Resume => self.is_paused = false,
            Command::Inspect => return Ok(Answer::View(VcpuView::read(self.fd)?.into())),
            Command::WriteRegisters(registers) => registers.write(self.fd)?,
            Command::SetTsc(value) => arch::set_tsc(self.fd, value)?,
            Command::Debug(motion, watches) => {
                arch::set_debug(&self.vm.kvm, self.fd, motion, &watches)?;
                (self.motion, self.watches) = (motion, watches);
            }
            Command::Save => {
                return Ok(Answer::Saved(VcpuState::save(&self.vm.kvm, self.fd)?.into()));
            }
            Command::Restore(state, tsc) => {
                state.restore(self.fd, tsc, self.index == 0)?;
                self.false_starts = 0;
                arch::announce_pause(self.fd);
            }
        }
        Ok(Answer::Done)
    }

    /// Runs the guest until its next exit. Returns false if a signal or a closed gate came first.
    fn enter_guest(&mut self) -> Result<bool> {
        if self.index == 0 {
            self.has_queued_interrupt |= self.devices.offer_interrupt(self.fd)?;
        }
        self.run_to_exit()
    }

    fn run_to_exit(&mut self) -> Result<bool> {
        let fd = &mut *self.fd;
        let Some(exit) = self.pass.enter(move || fd.run()) else { return Ok(false) };
        self.has_queued_interrupt &= exit.is_err();
        let next = exit::handle(exit, &self.devices.bus, &self.vm.status.counters)?;
        self.complete(next)
    }

    /// KVM neither shows nor drops a vector of the PIC that it has queued, so a checkpoint needs the
    /// guest to have taken it. A kick can end an entry before that, and the kicks of whoever waits for
    /// the pause end an entry that goes on for long.
    fn let_queued_interrupt_in(&mut self) -> Result {
        const TRIES: usize = 4;
        let may_run = self.motion == Motion::Continue && !self.vm.hooks.is_held.load(SeqCst);
        for _ in 0..TRIES {
            if may_run && self.has_queued_interrupt && arch::may_hold_interrupt(self.fd) {
                self.vm.hooks.gate.end_stall();
                self.run_to_exit()?;
            }
        }
        self.has_queued_interrupt = false;
        Ok(())
    }

    /// After an exit for a device, KVM completes the instruction only in the next KVM_RUN: until
    /// then, a load has not reached its register. With `immediate_exit`, KVM_RUN does that and
    /// returns before the guest runs on. One instruction can take several exits.
    fn finish_access(&mut self) -> Result {
        self.fd.set_kvm_immediate_exit(1);
        while !self.vm.status.is_over() {
            let next = exit::handle(self.fd.run(), &self.devices.bus, &self.vm.status.counters)?;
            if !self.complete(next)? {
                break;
            }
        }
        kick::clear_wake(self.fd);
        Ok(())
    }

    /// Does the part of an exit that needs the vCPU itself. Returns false if there was no exit.
    fn complete(&mut self, next: Next) -> Result<bool> {
        let is_false_start = matches!(next, Next::NotStarted);
        self.false_starts = if is_false_start { self.false_starts.saturating_add(1) } else { 0 };
        match next {
            Next::Interrupted | Next::NotStarted => {
                kick::clear_wake(self.fd);
                return Ok(false);
            }
            Next::EndOfInterrupt(vector) => {
                self.devices.end_of_interrupt(vector);
                return Ok(false);
            }
            Next::Ports if self.meets_breakpoint()? => {}
            Next::Ports => {
                self.devices.serve_ports(self.fd)?;
                self.after_access();
            }
            Next::Accessed => self.after_access(),
            Next::Debug(exit) => {
                self.stop.get_or_insert(arch::debug_stop(&exit, &self.watches));
            }
            Next::Crashed(outcome) => self.crash(outcome),
            // A memory file that has lost pages explains whatever KVM has reported.
            Next::Unbacked | Next::Stuck(_) if let Some(error) = self.vm.slots.why_unbacked() => {
                self.vm.status.end(Outcome::Failed(error));
            }
            Next::Unbacked => {
                self.vm.status.end(Outcome::Failed(Error::new(ErrorKind::Host, UNBACKED)))
            }
            Next::Stuck(why) => self.crash(Outcome::Failed(arch::cannot_run(self.fd, &why))),
        }
        Ok(true)
    }

    fn after_access(&mut self) {
        if let Some(outcome) = self.vm.take_crash() {
            self.crash(outcome);
        }
        if let Some(hook) = &self.vm.hooks.after_access {
            hook(&mut || arch::registers_at_access(self.fd), PhysicalMemory(&self.vm.slots));
        }
    }

    /// If this exit is a breakpoint's, undoes the instruction.
    fn meets_breakpoint(&mut self) -> Result<bool> {
        let Some(stops) = &self.vm.hooks.stops else { return Ok(false) };
        let read = arch::port_read(self.fd)?;
        let Some((_, before)) = read.filter(|it| stops.breakpoints.lock().contains(&it.0)) else {
            return Ok(false);
        };
        self.stop = Some(Stop::Breakpoint);
        self.finish_access()?;
        before.write(self.fd).map(|()| true)
    }

    fn report_stop(&mut self) -> Result {
        if self.stop.is_some() {
            self.finish_access()?;
        }
        if let Some((stop, stops)) = self.stop.take().zip(self.vm.hooks.stops.as_ref()) {
            self.motion = Motion::Stay;
            stops.report(self.index, stop);
        }
        Ok(())
    }

    fn crash(&mut self, outcome: Outcome) {
        self.vm.crashed_vcpu.get_or_init(|| self.index);
        match self.vm.hooks.stops {
            Some(_) => self.stop = Some(Stop::Crashed(outcome)),
            None => self.vm.status.end(outcome),
        }
    }
}

//! gdb's requests, as gdbstub passes them on. Thread n is vCPU n - 1.

use std::convert::Infallible;

use gdbstub::common::{Signal, Tid};
use gdbstub::outputln;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::breakpoints::*;
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps};
use gdbstub::target::ext::target_description_xml_override::*;
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{Target, TargetError, TargetResult};
use tandem_machine::{Activity, Command, Motion, Trigger, VcpuView};
use tandem_postmortem::AddressSpace;

use crate::breakpoints::{Refusal, restore};
use crate::processor::Processor;
use crate::registers::{self, RegisterBytes, X86};

const EFAULT: u8 = 14;
const HELP: &str = "\
monitor registers        each link's registers, without the effects of reading them
monitor vectors          each link's MSI-X vectors, and what waits for them
monitor events           each link's last events
monitor info registers   each vCPU's general and control registers";

pub(crate) fn thread_of(vcpu: usize) -> Tid {
    Tid::MIN.saturating_add(vcpu)
}

impl Processor {
    fn view(&self, thread: Tid) -> TargetResult<VcpuView, Self> {
        self.views.get(thread.get() - 1).cloned().ok_or(TargetError::NonFatal)
    }

    /// gdb's protocol has no room for the reason, so Tandem prints it.
    fn answer(&self, address: u64, result: Result<(), Refusal>) -> TargetResult<bool, Self> {
        Ok(result
            .inspect_err(|why| self.debuggee.say(&format!("cannot stop at {address:#x}: {why}")))
            .is_ok())
    }

    fn set_motion(&mut self, thread: Tid, motion: Motion) -> Result<(), Infallible> {
        if thread.get() <= self.views.len() {
            self.motions.named.entry(thread.get() - 1).or_insert(motion);
        }
        Ok(())
    }
}

/// The CPU cannot watch reads alone. gdb asks for all accesses if that is refused.
fn trigger_of(kind: WatchKind) -> Option<Trigger> {
    match kind {
        WatchKind::Write => Some(Trigger::Write),
        WatchKind::ReadWrite => Some(Trigger::Access),
        WatchKind::Read => None,
    }
}

fn copy_start(from: &[u8], to: &mut [u8]) -> usize {
    let count = from.len().min(to.len());
    to[..count].copy_from_slice(&from[..count]);
    count
}

/// Says that the target has each of these extensions.
macro_rules! supports {
    ($($method:ident: $operations:ident),*) => {
        $(fn $method(&mut self) -> Option<$operations<'_, Self>> { Some(self) })*
    };
}

impl Target for Processor {
    type Arch = X86;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, X86, Infallible> {
        BaseOps::MultiThread(self)
    }

    supports!(support_breakpoints: BreakpointsOps, support_monitor_cmd: MonitorCmdOps);
    supports!(support_target_description_xml_override: TargetDescriptionXmlOverrideOps);
}

impl MultiThreadBase for Processor {
    fn read_registers(&mut self, into: &mut RegisterBytes, thread: Tid) -> TargetResult<(), Self> {
        *into = registers::encode(&self.view(thread)?, self.is_32_bit);
        Ok(())
    }

    fn write_registers(&mut self, from: &RegisterBytes, thread: Tid) -> TargetResult<(), Self> {
        let new = registers::decode(&self.view(thread)?, &from.bytes, self.is_32_bit);
        let is_written = new.is_some_and(|new| {
            self.send_command(thread.get() - 1, Command::WriteRegisters(new.into()))
        });
        self.refresh_registers();
        if is_written { Ok(()) } else { Err(TargetError::NonFatal) }
    }

    fn read_addrs(
        &mut self,
        address: u64,
        into: &mut [u8],
        thread: Tid,
    ) -> TargetResult<usize, Self> {
        let registers = self.view(thread)?.registers;
        let count = self.with_boot(|_, _, boot| {
            AddressSpace::new(&boot.memory(), &registers).read(address, into)
        });
        self.breakpoints.hide(address, into);
        count.filter(|&count| count > 0).ok_or(TargetError::Errno(EFAULT))
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], thread: Tid) -> TargetResult<(), Self> {
        let registers = self.view(thread)?.registers;
        let written = self.with_boot(|_, _, boot| {
            let memory = boot.memory();
            let space = AddressSpace::new(&memory, &registers);
            (0..).zip(bytes).try_for_each(|(offset, &byte)| {
                memory
                    .write(space.translate(address.checked_add(offset)?)?.0, &[byte])
                    .then_some(())
            })
        });
        written.flatten().ok_or(TargetError::Errno(EFAULT))
    }

    fn list_active_threads(&mut self, add: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        (0..self.views.len().max(1)).map(thread_of).for_each(add);
        Ok(())
    }

    supports!(support_resume: MultiThreadResumeOps, support_thread_extra_info: ThreadExtraInfoOps);
}

impl ThreadExtraInfo for Processor {
    fn thread_extra_info(&self, thread: Tid, into: &mut [u8]) -> Result<usize, Infallible> {
        let activity = match self.view(thread).map(|it| it.activity) {
            Ok(Activity::Halted) => ", halted",
            Ok(Activity::NotStarted) => ", not started",
            _ => "",
        };
        Ok(copy_start(format!("vCPU {}{activity}", thread.get() - 1).as_bytes(), into))
    }
}

/// A guest has no signals, so those that gdb passes are ignored.
impl MultiThreadResume for Processor {
    /// The server lets the vCPUs go when gdbstub has answered.
    fn resume(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.motions = Default::default();
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        thread: Tid,
        _: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.set_motion(thread, Motion::Continue)
    }

    supports!(support_single_step: MultiThreadSingleStepOps, support_scheduler_locking: MultiThreadSchedulerLockingOps);
}

impl MultiThreadSingleStep for Processor {
    fn set_resume_action_step(&mut self, thread: Tid, _: Option<Signal>) -> Result<(), Infallible> {
        self.set_motion(thread, Motion::Step)
    }
}

impl MultiThreadSchedulerLocking for Processor {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.motions.others = Motion::Stay;
        Ok(())
    }
}

impl Breakpoints for Processor {
    supports!(support_sw_breakpoint: SwBreakpointOps, support_hw_breakpoint: HwBreakpointOps);
    supports!(support_hw_watchpoint: HwWatchpointOps);
}

impl SwBreakpoint for Processor {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let result =
            self.with_boot(|breakpoints, setup, boot| breakpoints.insert(setup, boot, address));
        self.answer(address, result.unwrap_or(Err("it is not running")))
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        if let Some(place) = self.breakpoints.remove(address) {
            self.with_boot(|_, setup, boot| restore(setup, boot, place));
        }
        Ok(true)
    }
}

impl HwBreakpoint for Processor {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let result = self.breakpoints.watch(&self.setup, address, 1, Trigger::Execute);
        self.answer(address, result)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.breakpoints.unwatch(address, 1, Trigger::Execute);
        Ok(true)
    }
}

impl HwWatchpoint for Processor {
    fn add_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let Some(trigger) = trigger_of(kind) else { return Ok(false) };
        let result = self.breakpoints.watch(&self.setup, address, length, trigger);
        self.answer(address, result)
    }

    fn remove_hw_watchpoint(
        &mut self,
        address: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        Ok(trigger_of(kind)
            .map(|trigger| self.breakpoints.unwatch(address, length, trigger))
            .is_some())
    }
}

impl TargetDescriptionXmlOverride for Processor {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        into: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let xml = registers::description(self.is_32_bit);
        let rest = usize::try_from(offset)
            .ok()
            .and_then(|it| xml.as_bytes().get(it..))
            .unwrap_or_default();
        Ok(copy_start(&rest[..length.min(rest.len())], into))
    }
}

impl MonitorCmd for Processor {
    fn handle_monitor_cmd(
        &mut self,
        command: &[u8],
        mut out: ConsoleOutput<'_>,
    ) -> Result<(), Infallible> {
        let command = Vec::from_iter(
            String::from_utf8_lossy(command).split_whitespace().map(str::to_lowercase),
        )
        .join(" ");
        // Linux's gdb scripts send this one, to learn that each thread is a CPU.
        let lines = if command == "info registers" {
            let line = |(vcpu, view): (usize, &VcpuView)| {
                let values = view
                    .registers
                    .named()
                    .into_iter()
                    .map(|(name, value)| format!(" {name}={value:#x}"));
                format!("vCPU {vcpu}:{}", String::from_iter(values))
            };
            self.views.iter().enumerate().map(line).collect()
        } else {
            self.debuggee.monitor(&command).unwrap_or_else(|| vec![HELP.into()])
        };
        for line in lines {
            outputln!(out, "{line}");
            out.flush();
        }
        Ok(())
    }
}

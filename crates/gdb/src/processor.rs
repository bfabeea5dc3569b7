//! Stops the processor and lets it go on, whether or not gdb is connected.

use std::collections::BTreeMap;

use tandem_machine::{Answer, Boot, Command, Motion, Stop, VcpuView};
use tandem_postmortem::{AddressSpace, describe_crash};
use tandem_spec::Outcome;

use crate::breakpoints::Breakpoints;
use crate::debuggee::{Debuggee, Setup};

/// How each vCPU is to go on.
#[derive(Clone, Default)]
pub(crate) struct Motions {
    /// Of the vCPUs that gdb has named.
    pub(crate) named: BTreeMap<usize, Motion>,
    pub(crate) others: Motion,
}

pub(crate) struct Processor {
    pub(crate) debuggee: Box<dyn Debuggee>,
    pub(crate) setup: Setup,
    pub(crate) breakpoints: Breakpoints,
    pub(crate) is_32_bit: bool,
    /// The vCPUs as the last stop has left them.
    pub(crate) views: Vec<VcpuView>,
    pub(crate) motions: Motions,
    /// The crash that ends the boot when it goes on.
    pub(crate) crash: Option<Outcome>,
}

impl Processor {
    pub(crate) fn new(debuggee: Box<dyn Debuggee>, setup: Setup) -> Self {
        let (is_32_bit, (breakpoints, views, motions)) =
            (setup.image.is_32_bit(), Default::default());
        Self { debuggee, setup, breakpoints, is_32_bit, views, motions, crash: None }
    }

    /// Calls `work` with the current boot. `None` if there is none, as for a stopped remote processor.
    pub(crate) fn with_boot<T>(
        &mut self,
        work: impl FnOnce(&mut Breakpoints, &Setup, &Boot) -> T,
    ) -> Option<T> {
        let Self { debuggee, setup, breakpoints, .. } = self;
        let (mut work, mut result) = (Some(work), None);
        debuggee.visit_boot(&mut |boot| {
            result = work.take().map(|work| work(breakpoints, setup, boot))
        });
        result
    }

    pub(crate) fn send_command(&mut self, vcpu: usize, command: Command) -> bool {
        let answer = self.with_boot(|_, _, boot| boot.ask(vcpu, command, None));
        matches!(answer, Some(Some(Answer::Done)))
    }

    pub(crate) fn stop(&mut self) {
        self.debuggee.hold();
        self.refresh_registers();
    }

    /// A processor that has no boot keeps its last registers, since gdb needs a thread.
    pub(crate) fn refresh_registers(&mut self) {
        if let Some(views) = self.with_boot(|_, _, boot| boot.vcpus()) {
            self.views = views.into_iter().map(Option::unwrap_or_default).collect();
        }
    }

    /// The next stop that has not been dealt with. A new boot gets the breakpoints first.
    pub(crate) fn take_stop(&mut self) -> Option<(usize, Stop)> {
        self.setup.stops.raised.take();
        let stop = self.setup.stops.queue.lock().pop_front()?;
        if stop.1 == Stop::Booted {
            self.crash = None;
            let lost =
                self.with_boot(|breakpoints, setup, boot| breakpoints.insert_again(setup, boot));
            for address in lost.unwrap_or_default() {
                self.debuggee.say(&format!(
                    "has restarted without its breakpoint at {address:#x}, which is not mapped yet"
                ));
            }
        }
        Some(stop)
    }

    /// Call when the processor has stopped for a crash. Puts the vCPU back to the faulting
    /// instruction where that is known, and returns what has happened.
    pub(crate) fn see_crash(&mut self, vcpu: usize, outcome: Outcome) -> String {
        let view = self.views.get(vcpu).cloned().unwrap_or_default();
        let described = self.with_boot(|_, setup, boot| {
            let memory = boot.memory();
            let space = AddressSpace::new(&memory, &view.registers);
            describe_crash(&setup.image.of(&space), &space, &view, &outcome)
        });
        let (text, fault) = described.unwrap_or(("has crashed".into(), None));
        if let Some(fault) = fault {
            self.send_command(vcpu, Command::WriteRegisters(fault.registers.into()));
            self.refresh_registers();
        }
        self.crash = Some(outcome);
        text
    }

    /// The vCPU that gdb wants to step, if it is in user mode and this host cannot step there.
    pub(crate) fn cannot_step(&self) -> Option<usize> {
        let is_in_user_mode =
            |vcpu: &usize| self.views.get(*vcpu).is_some_and(|it| it.registers.special.cs.dpl == 3);
        let mut stepping =
            self.motions.named.iter().filter(|it| *it.1 == Motion::Step).map(|it| *it.0);
        stepping
            .find(is_in_user_mode)
            .filter(|_| !self.setup.support.steps_user_mode && self.crash.is_none())
    }

    /// Lets the vCPUs go on, unless one of them has a stop that is still to be reported.
    pub(crate) fn go_on(&mut self) {
        let mut queue = self.setup.stops.queue.lock();
        // Several vCPUs can stop at once. One that stands before a breakpoint will meet it again.
        queue.retain(|(_, stop)| match stop {
            Stop::Watched(watch) => {
                watch.trigger != tandem_machine::Trigger::Execute
                    && self.breakpoints.watches.contains(watch)
            }
            other => matches!(other, Stop::Booted | Stop::Crashed(_)),
        });
        if !queue.is_empty() && self.crash.is_none() {
            return self.setup.stops.raised.raise();
        }
        drop(queue);
        let (Motions { named, others }, crash) = (self.motions.clone(), self.crash.take());
        self.with_boot(|breakpoints, setup, boot| match crash {
            Some(crash) => {
                setup.stops.queue.lock().clear();
                // The post-mortem compares the code with the file's.
                breakpoints.lift(setup, boot);
                boot.end(crash);
            }
            None => {
                let command = |vcpu| {
                    Command::Debug(
                        *named.get(&vcpu).unwrap_or(&others),
                        breakpoints.watches.clone(),
                    )
                };
                (0..).map_while(|vcpu| boot.ask(vcpu, command(vcpu), None)).for_each(drop);
            }
        });
        self.debuggee.release();
    }

    /// Takes out all that gdb has put in, and lets the processor run.
    pub(crate) fn run_free(&mut self) {
        self.with_boot(|breakpoints, setup, boot| breakpoints.lift(setup, boot));
        self.breakpoints = Breakpoints::default();
        self.motions = Default::default();
        self.go_on();
    }
}

//! Where each vCPU is, in words.

use tandem_machine::{Activity, VcpuView};
use tandem_spec::Outcome;

use crate::fault::{Fault, was_reset_by_kvm};
use crate::image::{Image, LazyImage};
use crate::paging::{AddressSpace, Memory};
use crate::unwind::backtrace;

/// A line for each vCPU, with its backtrace. `crashed` names the vCPU that has ended the boot, and how.
pub fn describe_vcpus(
    image: &LazyImage,
    memory: &dyn Memory,
    views: &[Option<VcpuView>],
    crashed: Option<(usize, &Outcome)>,
) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, view) in views.iter().enumerate() {
        let Some(view) = view else { continue };
        let space = AddressSpace::new(memory, &view.registers);
        let image = image.of(&space);
        let mut registers = view.registers;
        let state = match (crashed, view.activity) {
            (Some((vcpu, outcome)), _) if vcpu == index => {
                let (text, fault) = describe_crash(&image, &space, view, outcome);
                registers = fault.map_or(registers, |it| it.registers);
                text
            }
            (_, Activity::NotStarted) => "has not been started".into(),
            (_, Activity::Running) => "is running".into(),
            (_, Activity::Halted) => {
                // It stands after its `hlt`, which may be the end of a line or of a function.
                registers.general.rip = registers.general.rip.wrapping_sub(1);
                let can_wake = registers.has_interrupts_on();
                if can_wake { "is halted" } else { "is halted with interrupts off" }.into()
            }
        };
        lines.push(format!("vCPU {index} {state}"));
        if view.activity != Activity::NotStarted && !was_reset_by_kvm(view) {
            lines.extend(backtrace(&image, &space, &registers));
        }
    }
    lines
}

/// What has happened to the vCPU that has ended its boot with `outcome`, to follow "vCPU 0".
pub fn describe_crash(
    image: &Image,
    space: &AddressSpace,
    view: &VcpuView,
    outcome: &Outcome,
) -> (String, Option<Fault>) {
    if was_reset_by_kvm(view) {
        let text = "has crashed, and its registers are lost: on AMD-V, KVM resets a vCPU at a triple \
                    fault. A handler for exceptions, as the kit has, keeps them";
        return (text.into(), None);
    }
    let guess =
        || Fault::guessed(space, &view.registers).filter(|_| *outcome == Outcome::TripleFault);
    match (Fault::recorded(image, space, &view.registers), guess()) {
        (Some(fault), _) => (format!("has crashed: {fault}"), Some(fault)),
        (None, Some(fault)) => (format!("has crashed, probably by this: {fault}"), Some(fault)),
        (None, None) => ("has crashed".into(), None),
    }
}

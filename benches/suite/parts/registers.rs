//! What a driver does beside ringing: words, and masks.

use crate::context::Context;
use crate::error::Result;
use crate::programs::{QEMU, WORKLOADS, is_installed};
use crate::results::Better::Lower;
use crate::results::Section;
use crate::vmm::Vmm;

pub fn words(context: &Context, section: &mut Section) -> Result {
    let count = context.pick([10, 1000, 1000]);
    let rivals = [
        ("doorbell", ""),
        ("word", "words"),
        // The same instructions on plain memory show what those alone cost.
        ("shared memory", "words in_memory"),
        ("doorbell in user mode", "user"),
        ("word in user mode", "words user"),
    ];
    context.in_turn([25, 100], &rivals, |(name, option)| {
        let (asks, answers) =
            (format!("workload=ask count={count} {option}"), format!("workload=answer {option}"));
        let times = Vmm::tandem("--mode both").pair(WORKLOADS, &asks, &answers)?.0.samples()?;
        section.record_times(name, times);
        Ok(())
    })?;
    section.ratio("word p50", "doorbell p50", Lower, Some(1.05));
    section.ratio("word p50", "shared memory p50", Lower, Some(1.05));
    section.ratio("word in user mode p50", "doorbell in user mode p50", Lower, Some(1.05));
    Ok(())
}

pub fn masks(context: &Context, section: &mut Section) -> Result {
    let mut rivals = vec![("Tandem", Vmm::tandem("--mode both"), "ien channels=8")];
    if is_installed(section, "QEMU", QEMU) {
        rivals.push(("QEMU", Vmm::Qemu, ""));
    }
    if let Some(other) = &context.other_tandem {
        rivals.push(("other", Vmm::tandem_at(other, "--mode both"), "ien channels=8"));
    }
    let (many, few) = (context.pick([3, 100, 1000]), context.pick([1, 5, 20]));
    // A rare mask finds the irqfds attached, which is the dearest case.
    for (case, count, options) in
        [("idle", many, ""), ("busy", many, "busy"), ("rare", few, "busy gap=20000000")]
    {
        context.in_turn([7, 15], &rivals, |(name, vmm, device)| {
            let masks = format!("workload=mask count={count} {options} {device}");
            let (mut guest, _peer, _link) =
                vmm.pair(WORKLOADS, &masks, &format!("workload=answer {device}"))?;
            guest.until("pingpong: done")?;
            for kind in ["vector", "function", "ien"] {
                if let Ok(total) = guest.number(kind) {
                    let each = total / f64::from(count) / 1000.0;
                    section.record(&format!("{name} {case} {kind}"), "µs", Lower, each);
                }
            }
            Ok(())
        })?;
        let ours = |kind| format!("Tandem {case} {kind}");
        section.ratio(&ours("vector"), &format!("QEMU {case} vector"), Lower, Some(0.5));
        for kind in ["function", "ien"] {
            section.ratio(&ours(kind), &ours("vector"), Lower, Some(2.0));
        }
    }
    Ok(())
}

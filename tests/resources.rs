//! A binary of its own, since it counts what the whole process holds.

mod support;

use support::puppet::{POWER_OFF, PUPPET, poke};
use support::{MODES, PATIENCE, Scratch, eventually};
use tandem::{HostPeer, Link, Share, Trace, Vm};

/// Descriptors, threads and mappings.
fn held() -> [usize; 3] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
    ]
}

/// A guest with one of everything, which ends in one of three ways.
fn live_and_end(scratch: &Scratch, round: usize) {
    let (socket, local) =
        (Link::socket(scratch.path("link")).mode(MODES[round % 3]), Link::local());
    let mut builder = Vm::builder(PUPPET)
        .cpus(2)
        .link(socket)
        .link(local.clone())
        .share(Share::new(scratch.path("")));
    if round.is_multiple_of(2) {
        builder = builder.trace(&Trace::create(scratch.path("trace")).unwrap());
    }
    let (_peer, vm) = (HostPeer::join(&local).unwrap(), builder.start().unwrap());
    vm.wait_for("puppet", PATIENCE).unwrap();
    match round / 3 % 3 {
        0 => vm.pause(),
        1 => _ = (vm.type_text(poke(POWER_OFF)).unwrap(), vm.wait()),
        _ => _ = builder.start().unwrap_err(),
    }
}

#[test]
#[ignore = "too slow for the quick tier; scripts/test runs it"]
fn three_hundred_guests_leave_nothing_behind() {
    let scratch = Scratch::new();
    let [descriptors, threads, _] = held();
    // The C library keeps some stacks and heaps for later threads.
    (0..18).for_each(|round| live_and_end(&scratch, round));
    let [.., mappings] = held();
    (0..300).for_each(|round| live_and_end(&scratch, round));

    assert_eq!(held()[0], descriptors);
    // A thread that has been joined, and KVM's own workers, take a moment to vanish.
    eventually("the threads are gone", || held()[1] == threads);
    assert!(held()[2] <= mappings + 16, "{mappings} mappings became {}", held()[2]);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("kvm-vcpu") && !maps.contains("memfd:tandem"), "{maps}");
    assert_eq!(scratch.names(), ["trace"]);
}

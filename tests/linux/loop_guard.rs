//! The ping-pong module answers each ping, so an answer that its sender no longer expects would go
//! back and forth for ever. The module must end such a loop.

use tandem::{Broker, Builder, Event, HostPeer, Ivshmem, Link, Mode, Vm};

use crate::driver::{NO_KERNEL_WARNING, PARAMETERS, RUN, guest};
use crate::support::exec::run;
use crate::support::{PATIENCE, Scratch, assert_has, eventually};

const RELOAD: &str = "rmmod mbox_pp && insmod /lib/modules/*/mbox_pp.ko";

/// Leaves `pinger`'s ping with the paused `answerer`, lets `forget` make the pinger forget it,
/// and checks that the answer starts no lasting loop. `answerer` must have a vector for DATA.
fn assert_stray_answer_dies(pinger: Vm, answerer: &Vm, forget: impl FnOnce(Vm) -> Vm) -> Vm {
    run(answerer, "dmesg -c");
    answerer.pause();
    run(&pinger, &format!("dmesg -c; echo 10 >{PARAMETERS}/timeout_ms; ! {RUN}"));
    let pinger = forget(pinger);
    pinger.wait_ready(PATIENCE).unwrap();
    answerer.resume();
    eventually("one of them stops answering", || {
        [&pinger, answerer].iter().any(|vm| run(vm, "dmesg").contains("mbox_pp: dropped"))
    });

    // A message that still went round would add to the count. QEMU now and then delivers an
    // interrupt twice, which starts one more loop, so this waits until that has ended too.
    let received = || -> u64 {
        run(answerer, "awk '/tandem-data0/ { print $2 }' /proc/interrupts").parse().unwrap()
    };
    let exchange = format!("cd {PARAMETERS}; echo 100000 >timeout_ms; echo 300 >iterations; {RUN}");
    eventually("an exchange each way is all that the link carries", || {
        let before = received();
        run(&pinger, &exchange);
        run(answerer, &exchange);
        received() - before == 600
    });
    pinger
}

/// Makes a guest forget its ping in each way that it can.
fn assert_no_loop_lasts(pinger: &Builder, answerer: &Vm) {
    let mut vm = pinger.start().unwrap();
    let move_and_return = format!("echo 1 >{PARAMETERS}/channel && echo 0 >{PARAMETERS}/channel");
    for command in [RELOAD, &move_and_return] {
        vm = assert_stray_answer_dies(vm, answerer, |vm| {
            run(&vm, command);
            vm
        });
    }
    // The answerer keeps the link and its memory, as it does through a reboot.
    let vm = assert_stray_answer_dies(vm, answerer, |vm| {
        drop(vm);
        pinger.start().unwrap()
    });
    for vm in [&vm, answerer] {
        run(vm, NO_KERNEL_WARNING);
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_forgotten_ping_starts_no_lasting_loop_on_a_mailbox() {
    let link = Link::local();
    let answerer = guest().link(link.clone().mode(Mode::Both)).start().unwrap();
    assert_no_loop_lasts(&guest().link(link.mode(Mode::Simple)), &answerer);
    let mailbox = &answerer.stats().mailboxes[0];
    assert_eq!([mailbox.signals_sent_by_vmm, mailbox.signals_received_by_vmm], [0, 0]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_forgotten_ping_starts_no_lasting_loop_on_ivshmem() {
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).vectors(2).start().unwrap();
    let guest = guest().ivshmem(Ivshmem::socket(scratch.path("socket")).vectors(2));
    assert_no_loop_lasts(&guest, &guest.start().unwrap());
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_loop_ends_without_a_write_when_a_program_has_data_where_marks_go() {
    let link = Link::local();
    let guest = guest().link(link.clone());
    let answerer = guest.clone().cmdline("mbox_pp.max_unmarked_answers=700").start().unwrap();
    let mut page = [0; 4096];
    page[255] = 1;
    HostPeer::join(&link).unwrap().write_memory(0, &page).unwrap();

    let pinger = assert_stray_answer_dies(guest.start().unwrap(), &answerer, |vm| {
        run(&vm, RELOAD);
        vm
    });
    assert_has(&run(&answerer, "dmesg"), "700 answers in a row");
    drop(pinger);
    let mut after = [0; 4096];
    HostPeer::join(&link).unwrap().read_memory(0, &mut after).unwrap();
    assert_eq!(after, page);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_peer_that_knows_no_marks_gets_every_answer_and_its_memory_back() {
    let link = Link::local().shm_bytes(4096);
    let peer = HostPeer::join(&link).unwrap();
    let memory = || {
        let mut bytes = vec![0; 4096];
        peer.read_memory(0, &mut bytes).unwrap();
        bytes
    };
    let ping = |count| {
        for _ in 0..count {
            peer.signal(Event::Data(0)).unwrap();
            peer.wait(Event::TxDone(0), PATIENCE).unwrap();
            peer.receive(0, PATIENCE).unwrap();
        }
    };
    // A mark for side 1 and channel 0, as a module that has died would leave it.
    peer.write_memory(200, b"MBPP\x01\0\0\0").unwrap();
    let vm = guest().link(link).start().unwrap();
    // The last of these answers is marked, and only the silence can remove that mark.
    ping(512);
    eventually("the marks are gone", || memory() == [0; 4096]);
    eventually("the memory can be mapped uncached", || {
        let bar = "$(sed -n '3s/^0x0*\\([^ ]*\\).*/\\1/p' /sys/class/misc/tandem0/device/resource)";
        let types = "/sys/kernel/debug/x86/pat_memtype_list";
        run(&vm, &format!("grep -c \"{bar}-\" {types}; true")) == "0"
    });

    peer.write_memory(0, &[0xa5; 4096]).unwrap();
    for _ in 0..300 {
        ping(1);
        assert!(memory() == [0xa5; 4096]);
    }
}

//! The mailbox controller and the ping-pong module, between two Linux guests.

use tandem::{
    Broker, Builder, Event, HostPeer, Ivshmem, IvshmemActivity, IvshmemPeer, Link, Mode, Share, Vm,
};

use crate::kernel::{linux, tandem_with_linux};
use crate::shell::Shell;
use crate::support::exec::run;
use crate::support::{MODES, PATIENCE, PROBE, Scratch, assert_has, eventually, prepared};

pub const RUN: &str = "echo run >/proc/mbox_pp/control";
pub const PARAMETERS: &str = "/sys/module/mbox_pp/parameters";
const REMOVE: &str = "echo 1 >/sys/bus/pci/devices/0000:00:01.0/remove";
pub const NO_KERNEL_WARNING: &str = "! dmesg | grep -E 'WARNING|BUG'";

fn boot(scratch: &Scratch, mode: Mode, more: &[&str]) -> Shell {
    let link = format!("{},mode={mode}", scratch.path("link"));
    // The emulated host can be slow, and only one test is about giving up.
    let cmdline = "mbox_pp.iterations=200 mbox_pp.timeout_ms=100000";
    Shell::boot_linux(&[&["--mbox-peer", &link, "--cmdline", cmdline], more].concat())
}

fn pair(scratch: &Scratch, modes: [Mode; 2]) -> [Shell; 2] {
    modes.map(|mode| boot(scratch, mode, &[])).map(Shell::ready)
}

/// A guest that starts in the folder of the tests' modules.
pub fn guest() -> Builder {
    linux()
        .cmdline("quiet mbox_pp.iterations=200 mbox_pp.timeout_ms=100000")
        .share(Share::new(prepared("MODULE")).read_only())
}

/// By CPU, for the interrupt called `name`.
fn interrupts(shell: &mut Shell, name: &str) -> Vec<u64> {
    let line = shell.run(&format!("grep {name} /proc/interrupts"));
    line.split_whitespace().skip(1).map_while(|count| count.parse().ok()).collect()
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn pingpong_measures_the_module_in_each_mode() {
    let finished = tandem_with_linux(&["pingpong", "--iterations", "300"]);
    let table = finished.assert_status(0).text();
    assert_eq!(finished.stderr.matches("mbox_pp: made 300 iterations, lasted").count(), 3);
    assert_eq!(finished.stderr.matches("mbox_pp: latency").count(), 3);
    MODES.iter().for_each(|mode| assert_has(&table, &format!("\n{mode} ")));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn either_side_runs_on_any_channel_and_each_data_is_acknowledged() {
    let scratch = Scratch::new();
    let [mut simple, mut both] = pair(&scratch, [Mode::Simple, Mode::Both]);
    for shell in [&mut simple, &mut both] {
        shell.run(&format!("echo 5 >{PARAMETERS}/channel; ! echo 8 >{PARAMETERS}/channel"));
    }
    for shell in [&mut simple, &mut both] {
        shell.run(RUN);
        let stamps: Vec<u64> =
            shell.run("cat /proc/mbox_pp/samples").lines().map(|it| it.parse().unwrap()).collect();
        assert!(stamps.len() == 201 && stamps.is_sorted());
        let (lasted, log) = (stamps[200] - stamps[0], shell.run("dmesg"));
        assert_has(&log, &format!("mbox_pp: made 200 iterations, lasted {} usecs", lasted / 1000));
        assert_has(
            &log,
            &format!("mbox_pp: latency {} us ({} ns)", lasted / 200_000, lasted / 200),
        );
    }
    assert_eq!(
        [interrupts(&mut both, "tandem-data5"), interrupts(&mut both, "tandem-txdone5")],
        [[400]; 2]
    );
    assert_eq!(simple.run("grep -c tandem /proc/interrupts"), "1");
    assert_eq!(both.run("grep -c tandem /proc/interrupts"), "17");
    let mailbox = &both.last("poweroff").result["mailboxes"][0];
    assert_eq!([&mailbox["signals_sent_by_vmm"], &mailbox["signals_received_by_vmm"]], [0, 0]);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_module_gives_up_on_a_silent_or_dead_peer_and_goes_on_with_the_next() {
    let scratch = Scratch::new();
    let mut shell = boot(&scratch, Mode::Receive, &[]).ready();
    let log = shell.run(&format!("echo 100 >{PARAMETERS}/timeout_ms; ! {RUN} && dmesg"));
    assert_has(
        &log,
        "mbox_pp: gave up after 0 iterations: the peer is silent for 100 ms (none is attached)",
    );

    // Neither binding anew nor a refused move may make it forget its ping.
    shell.run(&format!("echo 0 >{PARAMETERS}/channel && ! echo 8 >{PARAMETERS}/channel"));
    let mut peer = boot(&scratch, Mode::Both, &[]).ready();
    shell.run(&format!("echo 100000 >{PARAMETERS}/timeout_ms; {RUN}"));
    assert_eq!(
        interrupts(&mut peer, "tandem-data0"),
        [201],
        "the one given up, and no answer to its answer"
    );
    shell.begin(&format!("echo 1000000 >{PARAMETERS}/iterations; ! {RUN} && dmesg"));
    eventually("the exchange runs", || interrupts(&mut peer, "tandem-data0")[0] >= 210);
    drop(peer);
    assert_has(&shell.end().0, "iterations: the peer left");

    let _peer = boot(&scratch, Mode::Simple, &[]);
    shell.run(&format!("echo 50 >{PARAMETERS}/iterations; {RUN}"));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn interrupts_follow_their_affinity_under_traffic_and_none_is_lost() {
    for (mode, name) in [(Mode::Simple, "tandem-events"), (Mode::Both, "tandem-data0")] {
        let scratch = Scratch::new();
        let [mut pinger, mut mover] =
            [boot(&scratch, Mode::Both, &[]), boot(&scratch, mode, &["--cpus", "2"])]
                .map(Shell::ready);
        let irq = mover.run(&format!("grep {name} /proc/interrupts | cut -d: -f1"));
        mover.run(&format!(
            "while [ ! -e /stop ]; do for cpus in 1 2; do \
                echo $cpus 2>/dev/null >/proc/irq/{irq}/smp_affinity; usleep 10000; done; done & true"
        ));
        let mut rounds = 0;
        while rounds < 5 || interrupts(&mut mover, name).iter().any(|&count| count < 100) {
            pinger.run(RUN);
            rounds += 1;
            assert!(rounds < 100, "the interrupt does not move");
        }
        assert_eq!(interrupts(&mut pinger, "tandem-data0"), [200 * rounds]);
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_module_runs_over_ivshmem_on_any_vector_and_with_any_peer() {
    let arguments = ["pingpong", "--ivshmem", "--iterations", "200", "--mode", "simple,both"];
    assert_eq!(
        tandem_with_linux(&arguments)
            .assert_status(0)
            .stderr
            .matches("mbox_pp: made 200 iterations")
            .count(),
        2
    );

    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).vectors(20).start().unwrap();
    let server = Ivshmem::socket(scratch.path("socket")).vectors(20);
    let [_bystander, peer] = [(); 2].map(|()| IvshmemPeer::join(&server).unwrap());
    let guest = linux().link(Link::local()).ivshmem(server);
    let vm = guest.cmdline("quiet mbox_pp.link=1 mbox_pp.channel=19").start().unwrap();
    let chosen = vm
        .run("cd /sys/bus/pci/devices/*02.0/ivshmem && cat id peer && echo 1 >peer", PATIENCE)
        .unwrap();
    assert_eq!(chosen.stdout, b"2\n3\n");
    let await_ring = || while peer.next(PATIENCE).unwrap() != IvshmemActivity::Vector(19) {};
    peer.ring(2, 19).unwrap();
    await_ring();

    // A ping to nobody is lost here, so the next run must send another.
    let script = format!(
        "echo 50 >{PARAMETERS}/timeout_ms; cd /sys/bus/pci/devices/*02.0/ivshmem
        for id in 9 1; do echo $id >peer; {RUN}; done"
    );
    vm.run(script, PATIENCE).unwrap();
    await_ring();
}

/// Takes what `sender.ko` has logged, once that includes the loss of its peer.
fn sender_log(vm: &Vm) -> Vec<String> {
    eventually("the client hears of the loss", || run(vm, "dmesg").contains("sender: lost"));
    run(vm, NO_KERNEL_WARNING);
    run(vm, "dmesg -c | sed -n 's/.*sender: //p'").lines().map(String::from).collect()
}

/// What `sender.ko` logs when the words from 1 to `count` fail and it is then notified.
fn failures(count: u32, error: i32) -> Vec<String> {
    let ended = (1..=count).map(|word| format!("{word} ended with {error}"));
    ended.chain(["lost, attached 0".into()]).collect()
}

/// Sends the words 1 to 3 from three processes, and waits until each sleeps in the framework.
fn block_three_senders(vm: &Vm) {
    run(
        vm,
        "insmod sender.ko block=1 && for word in 1 2 3; do
            { echo $word >/proc/sender; echo returned >>/tmp/returned; } >/dev/null 2>&1 &
            until grep -q '^State:.D' /proc/$!/status; do usleep 1000; done
        done",
    );
}

fn await_three_senders(vm: &Vm) {
    eventually("the senders return", || run(vm, "cat /tmp/returned | wc -l") == "3");
    run(vm, "rm /tmp/returned && rmmod sender");
}

const ECONNRESET: i32 = -104;
const ENODEV: i32 = -19;

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_departure_fails_the_queued_messages_too_and_the_next_peer_gets_only_newer_ones() {
    for mode in [Mode::Simple, Mode::Both] {
        let link = Link::local();
        let peer = HostPeer::join(&link).unwrap();
        let vm = guest().link(link.clone().mode(mode)).start().unwrap();

        // One active message and a full queue.
        run(&vm, "insmod sender.ko && for word in $(seq 21); do echo $word >/proc/sender; done");
        drop(peer);
        assert_eq!(sender_log(&vm), failures(21, ECONNRESET));
        run(&vm, "echo 50 >/proc/sender");
        let peer = HostPeer::join(&link).unwrap();
        assert_eq!(peer.receive(3, PATIENCE).unwrap(), 50);
        eventually("it is acknowledged", || run(&vm, "dmesg").contains("50 ended with 0"));
        run(&vm, "rmmod sender && dmesg -c");

        block_three_senders(&vm);
        drop(peer);
        assert_eq!(sender_log(&vm), failures(3, ECONNRESET));
        await_three_senders(&vm);

        let peer = HostPeer::join(&link).unwrap();
        eventually("the guest sees the peer", || run(&vm, "dmesg").contains("a peer attached"));
        run(
            &vm,
            "insmod sender.ko retry=1 && for word in 1 2 3; do echo $word >/proc/sender; done",
        );
        drop(peer);
        assert_eq!(sender_log(&vm), failures(3, ECONNRESET));
        let peer = HostPeer::join(&link).unwrap();
        assert_eq!([(); 3].map(|()| peer.receive(3, PATIENCE).unwrap()), [101, 102, 103]);
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn removing_the_device_fails_every_message_and_tells_every_client() {
    let link = Link::local();
    let peer = HostPeer::join(&link).unwrap();
    let vm = guest().cpus(2).link(link).start().unwrap();
    let rescan = "echo 1 >/sys/bus/pci/rescan";

    run(&vm, &format!("{RUN} 2>/dev/null &"));
    peer.wait(Event::Data(0), PATIENCE).unwrap();
    block_three_senders(&vm);
    run(&vm, REMOVE);
    vm.wait_for("mbox_pp: gave up after 0 iterations: the device was removed", PATIENCE).unwrap();
    assert_eq!(sender_log(&vm), failures(3, ENODEV));
    let later = run(&vm, "echo 4 >/proc/sender; dmesg -c");
    assert_has(&later, &format!("sender: 4 ended with {ENODEV}"));
    await_three_senders(&vm);

    // A client that retries for ever must hang neither the removal nor its own unloading.
    run(&vm, &format!("{rescan} && insmod sender.ko retry=1"));
    run(&vm, &format!("for word in 1 2 3; do echo $word >/proc/sender; done; {REMOVE}"));
    assert_eq!(sender_log(&vm), failures(3, ENODEV));
    eventually("the retries fail too", || {
        run(&vm, "cat /sys/module/sender/parameters/failed_retries").parse::<u32>().unwrap() > 100
    });
    run(&vm, &format!("rmmod sender && {rescan} && echo 0 >{PARAMETERS}/channel"));
    run(&vm, &format!("rmmod mbox_pp tandem_mbox && {NO_KERNEL_WARNING}"));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_probe_guest_and_the_module_exchange_over_ivshmem_in_both_roles() {
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).start().unwrap();
    let server = Ivshmem::socket(scratch.path("socket"));
    let probe = Vm::builder(PROBE).memory_bytes(8 << 20).ivshmem(server.clone());
    let echo = probe.clone().cmdline("pingpong=echo").start().unwrap();
    let vm = guest().ivshmem(server).start().unwrap();
    echo.wait_for("pingpong: ready", PATIENCE).unwrap();
    run(&vm, RUN);
    drop(echo);

    let ping = probe.cmdline("pingpong=ping pingpong_iterations=100").start().unwrap();
    ping.wait_for("pingpong: done", PATIENCE).unwrap();
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn removing_an_ivshmem_device_ends_the_exchange_too() {
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).start().unwrap();
    let server = Ivshmem::socket(scratch.path("socket"));
    let peer = IvshmemPeer::join(&server).unwrap();
    let vm = guest().ivshmem(server).start().unwrap();
    run(&vm, &format!("{RUN} 2>/dev/null &"));
    while peer.next(PATIENCE).unwrap() != IvshmemActivity::Vector(0) {}
    run(&vm, REMOVE);
    vm.wait_for("mbox_pp: gave up after 0 iterations: the device was removed", PATIENCE).unwrap();
    run(&vm, &format!("rmmod mbox_pp tandem_mbox && {NO_KERNEL_WARNING}"));
}

/// `scripts/soak` runs this at its full size.
mod long_counts {
    use super::*;
    use crate::support::count;

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn the_driver_works_after_each_of_many_reloads_and_after_a_rescan() {
        let scratch = Scratch::new();
        let [mut one_vector, mut all_vectors] = pair(&scratch, [Mode::Simple, Mode::Both]);
        let load = "insmod /lib/modules/*/mbox_pp.ko iterations=2 timeout_ms=100000";
        let reload = format!(
            "rmmod mbox_pp tandem_mbox && insmod /lib/modules/*/tandem_mbox.ko && {load} && {RUN}"
        );
        let reloads = count(10, 100).to_string();
        let script = format!(
            "dmesg -c >/dev/null; for i in $(seq {reloads}); do {reload} || break; done; dmesg | grep -c 'made 2 '"
        );
        assert_eq!(one_vector.run(&script), reloads);
        assert_eq!(all_vectors.run(&script), reloads);

        for shell in [&mut one_vector, &mut all_vectors] {
            // The module keeps its channel through the removal, and must find it dead.
            shell.run(&format!("echo 1 >/sys/bus/pci/devices/0000:00:01.0/remove; ! {RUN}"));
            shell.run(&format!("echo 1 >/sys/bus/pci/rescan; echo 0 >{PARAMETERS}/channel; {RUN}"));
            assert_has(&shell.run("dmesg"), "BAR 0 [mem 0xc");
            assert_eq!(shell.run("dmesg | grep -E 'WARNING|BUG'; true"), "");
        }
    }
}

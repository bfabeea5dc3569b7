//! Ordinary programs on a link: the character device, the queue and `tq`.

use std::time::{Duration, Instant};

use tandem::queue::Error;
use tandem::{Broker, Builder, Event, HostPeer, Ivshmem, IvshmemPeer, Link, Mode, Pair, Share};

use crate::kernel::{linux, tandem_with_linux};
use crate::shell::Shell;
use crate::support::exec::output_of;
use crate::support::prepared;
use crate::support::process::command;
use crate::support::{MODES, PATIENCE, Scratch, assert_has};

/// It starts in the folder of the tests' programs.
fn guest() -> Builder {
    linux().cmdline("quiet").share(Share::new(prepared("PROGRAMS")).read_only())
}

fn run_both(pair: &Pair, a: &str, b: &str) -> [String; 2] {
    std::thread::scope(|scope| {
        let b = scope.spawn(|| output_of(&pair.b, b));
        [output_of(&pair.a, a), b.join().unwrap()]
    })
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn cat_reads_and_writes_files_on_a_share() {
    let (scratch, content) = (Scratch::new(), b"0123456789".repeat(20_000));
    scratch.file("in", &content);
    let guests = ["pair", "--share", &scratch.path("")];
    let commands = ["--a-exec", "tq cat <in", "--b-exec", "tq cat -l >out"];
    tandem_with_linux(&[&guests[..], &commands].concat()).assert_status(0);
    assert!(std::fs::read(scratch.path("out")).unwrap() == content);
}

/// Sends five lines to the epoll example. The pauses let it go back to sleep.
const SLOW_LINES: &str = "for i in 1 2 3 4 5; do echo line $i; usleep 50000; done | tq cat";
const LINES: &str = "line 1\nline 2\nline 3\nline 4\nline 5\n";

/// `long_counts` has the third mode.
#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_epoll_example_receives_in_simple_and_receive() {
    let pair = Pair::builder(guest(), guest()).modes(Mode::Simple, Mode::Receive).start().unwrap();
    assert_eq!(run_both(&pair, SLOW_LINES, "./epoll")[1], LINES);
    assert_eq!(run_both(&pair, "./epoll", SLOW_LINES)[0], LINES);
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn the_device_maps_rings_and_tells_of_events_in_each_mode() {
    for mode in MODES {
        let link = Link::local();
        let peer = HostPeer::join(&link).unwrap();
        let vm = guest().link(link.mode(mode)).start().unwrap();
        let answer = move || {
            for round in 1..=50u32 {
                peer.write_memory((2 << 20) - 4, &round.to_le_bytes()).unwrap();
                peer.signal(Event::Data(2)).unwrap();
                peer.wait(Event::TxDone(2), PATIENCE).unwrap();
                peer.wait(Event::Data(2), PATIENCE).unwrap();
                let mut word = [0; 4];
                peer.read_memory(0, &mut word).unwrap();
                assert_eq!(word, round.to_le_bytes());
            }
            peer.signal(Event::TxDone(2)).unwrap();
            peer.wait(Event::Data(2), PATIENCE).unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(answer);
            let expected = format!("8 channels, side 1, mode {}, 2097152 bytes\n", mode as u8);
            assert_eq!(output_of(&vm, "./chardev"), expected);
        });
        let through_vmm = vm.stats().mailboxes[0].signals_sent_by_vmm;
        assert_eq!(through_vmm, if mode == Mode::Both { 0 } else { 101 });
    }
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn a_killed_program_frees_its_channel_and_each_end_hears_of_the_others_death() {
    let scratch = Scratch::new();
    let _broker = Broker::builder(scratch.path("socket")).vectors(2).start().unwrap();
    let (link, server) = (Link::local(), Ivshmem::socket(scratch.path("socket")).vectors(2));
    let (peer, ivshmem) = (HostPeer::join(&link).unwrap(), IvshmemPeer::join(&server).unwrap());
    let vm = guest().link(link).ivshmem(server).start().unwrap();
    let echoes = |queue: &mut tandem::queue::Queue| {
        queue.send(b"hello", Duration::ZERO).unwrap();
        assert_eq!(queue.receive(&mut [0; 8], PATIENCE).unwrap(), b"hello");
        queue.drain(PATIENCE).unwrap();
    };
    for (device, queue) in [peer.queue(1), ivshmem.queue(1, 1)].into_iter().enumerate() {
        let mut queue = queue.unwrap();
        for _ in 0..2 {
            output_of(&vm, &format!("tq -d /dev/tandem{device} echo &"));
            echoes(&mut queue);
            output_of(&vm, "killall -9 tq");
            assert_eq!(queue.peek(PATIENCE).err(), Some(Error::PeerGone));
        }
    }

    let mut queue = peer.queue(1).unwrap();
    output_of(&vm, "tq echo 2>/dev/console &");
    echoes(&mut queue);
    std::mem::forget(queue);
    drop(peer);
    vm.wait_for("tq: /dev/tandem0, channel 1: the queue's other end has gone", PATIENCE).unwrap();
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn tq_closes_and_then_waits_for_its_partner_so_that_no_successor_sees_that_go() {
    let link = Link::local();
    let (peer, vm) = (HostPeer::join(&link).unwrap(), guest().link(link).start().unwrap());
    output_of(&vm, "{ tq echo; echo status $?; } >/dev/console 2>&1 &");
    let mut queue = peer.queue(1).unwrap();
    queue.send(b"there?", PATIENCE).unwrap();
    queue.receive(&mut [0; 8], PATIENCE).unwrap();
    let sent = Instant::now();
    queue.send(b"", PATIENCE).unwrap();
    assert_eq!(queue.peek(PATIENCE).err(), Some(Error::PeerGone));
    // It has closed. This end stays open, so it may exit only when its two seconds are over.
    vm.wait_for("status 0", PATIENCE).unwrap();
    assert!(sent.elapsed() > Duration::from_millis(1900));
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn pingpong_measures_the_queue_between_programs() {
    let arguments = ["pingpong", "--mode", "queue", "--iterations", "100"];
    assert_has(&tandem_with_linux(&arguments).assert_status(0).text(), "\nqueue ");
}

#[test]
#[ignore = "boots Linux; scripts/test runs it"]
fn no_mapping_survives_a_removal_that_races_with_open_and_mmap() {
    let scratch = Scratch::new();
    let (link, programs) = (scratch.path("link,shm=256M"), prepared("PROGRAMS") + ":/mnt:ro");
    let options = ["--cpus", "2", "--mbox-peer", &link, "--share", &programs];
    let mut shell = Shell::boot_linux(&options).ready();
    // The race is a few instructions wide. Where the vCPUs share a host CPU, this makes the one
    // that maps likely to give way when it wakes the one that removes.
    let stat = shell.0.thread_file("tandem-vcpu0", "stat").unwrap();
    let thread = stat.split(' ').next().unwrap();
    assert!(command("renice", &["-n", "5", "-p", thread]).status().unwrap().success());
    assert_eq!(shell.run("./removal"), "0 mappings survived");
    shell.run("rmmod mbox_pp tandem_mbox && ! dmesg | grep -E 'WARNING|BUG'");
}

/// `scripts/soak` runs this at its full size.
mod long_counts {
    use super::*;
    use crate::support::count;

    #[test]
    #[ignore = "boots Linux; scripts/test runs it"]
    fn cat_moves_many_mib_and_the_other_commands_work() {
        let pair =
            Pair::builder(guest(), guest()).modes(Mode::Both, Mode::Receive).start().unwrap();
        // No two blocks are alike, and it is quicker than /dev/urandom.
        let size = count(8, 100) << 20;
        let data = format!(
            "head -c 1048573 /dev/urandom >/tmp/block; mkfifo /tmp/copy; md5sum </tmp/copy & \
        for i in $(seq 101); do echo $i; cat /tmp/block; done | head -c {size}"
        );
        let [sent, received] = run_both(
            &pair,
            &format!("{data} | tee /tmp/copy | tq cat; wait"),
            "mkfifo /tmp/copy; wc -c </tmp/copy >/tmp/size & tq cat -l | tee /tmp/copy | md5sum; wait",
        );
        assert_eq!((sent.len(), &sent), (36, &received));
        assert_eq!(output_of(&pair.b, "cat /tmp/size"), format!("{size}\n"));

        let [pinged, _] = run_both(&pair, "tq -c 7 -n 50 -s 3000 ping", "tq -c 7 -e echo");
        assert_has(&pinged, "50 round trips of 3000 bytes: p50 ");
        let [timed, counted] = run_both(&pair, "tq -n 5000 throughput", "tq -p interrupts sink");
        assert_has(&timed, "5000 messages of 64 bytes: ");
        assert_eq!(counted, "5000 messages, in order\n");
        assert_eq!(run_both(&pair, "./epoll", SLOW_LINES)[0], LINES);

        let refused = "for options in '-c 0' '-c 8' '-p x' '-d /none' '-t 0'; do \
        tq $options sink 2>&1; echo $?; done";
        let expected = "tq: /dev/tandem0, channel 0: Device or resource busy\n1\n\
        tq: -c takes 0 to 7, not \"8\"\n2\n\
        tq: -p takes adaptive, interrupts or polling, not \"x\"\n2\n\
        tq: /none, channel 1: No such file or directory\n1\n\
        tq: /dev/tandem0, channel 1: the queue's timeout passed\n124\n";
        assert_eq!(output_of(&pair.a, refused), expected);
    }
}

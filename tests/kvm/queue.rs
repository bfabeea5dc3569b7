//! The queue in the user modes of freestanding guests, on real doorbells.

use std::time::Duration;

use tandem::{Builder, HostPeer, Link, Mode, Outcome, Pair, Side, Vm};

use crate::support::process::{Process, tandem};
use crate::support::{MODES, PATIENCE, Scratch, WORKLOADS, assert_has, eventually};

fn guest(cmdline: &str) -> Builder {
    Vm::builder(WORKLOADS).memory_bytes(8 << 20).cmdline(cmdline)
}

/// The sink checks each message. Returns the doorbells that the sender rang.
fn stream(mode: Mode, count: u64, options: &str) -> u64 {
    let [source, sink] =
        ["source", "sink"].map(|role| guest(&format!("workload={role} count={count} {options}")));
    let pair = Pair::builder(source, sink).modes(mode, mode).shm_bytes(64 << 10).start().unwrap();
    assert_has(&pair.b.wait_for("done", PATIENCE).unwrap(), &format!("messages {count}\n"));
    pair.a.wait_for("doorbells ", PATIENCE).unwrap();
    pair.a.wait_for("\n", PATIENCE).unwrap().trim().parse().unwrap()
}

#[test]
fn messages_arrive_in_order_in_each_mode() {
    for (mode, options) in MODES.into_iter().zip(["policy=interrupts", "batch=7", "size=4096"]) {
        stream(mode, 10_000, options);
    }
}

#[test]
#[ignore = "too slow for the quick tier; scripts/test runs it"]
fn ten_million_messages_with_pauses_around_the_switch_arrive_once_each_in_order() {
    let doorbells = stream(Mode::Both, 10_000_000, "size=16 pauses poll_stop_idle=100000");
    assert!(doorbells > 100, "the switch was hardly tried: {doorbells} doorbells");
}

#[test]
fn an_idle_adaptive_pair_does_not_run() {
    let scratch = Scratch::new();
    let start = |role: &str| {
        let cmdline = format!("workload={role} count=100000 linger");
        Process::guest(WORKLOADS, &["--mbox-peer", &scratch.path("link"), "--cmdline", &cmdline])
    };
    let (sink, mut source) = (start("sink"), start("source"));
    source.stdout.until("done");
    for process in [sink, source] {
        let state = || {
            let status = process.thread_file("tandem-vcpu0", "status").unwrap();
            String::from_iter(
                status.lines().filter(|it| it.starts_with("State") || it.contains("ctxt")),
            )
        };
        // Only time can show that nothing happens.
        eventually("the vCPU sleeps undisturbed", || {
            let before = state();
            std::thread::sleep(Duration::from_millis(100));
            before.contains("State:\tS") && state() == before
        });
    }
}

#[test]
fn the_host_speaks_to_a_guest_that_dies_and_to_its_successor() {
    let link = Link::local().shm_bytes(64 << 10);
    let peer = HostPeer::join(&link.clone().side(Side::Zero)).unwrap();
    let mut queue = peer.queue(0).unwrap();
    for mode in MODES {
        let vm = guest("workload=mirror eighth").link(link.clone().mode(mode)).start().unwrap();
        for number in 0..1000u32 {
            queue.send(&number.to_le_bytes(), PATIENCE).unwrap();
            assert_eq!(queue.receive(&mut [0; 4], PATIENCE).unwrap(), number.to_le_bytes());
        }
        assert_eq!(vm.stop(), Outcome::Stopped);
        assert_eq!(queue.peek(PATIENCE).err(), Some(tandem::queue::Error::PeerGone));
    }
}

#[test]
fn pingpong_measures_the_queue_over_ivshmem_and_bare_polling() {
    let arguments = ["pingpong", "--ivshmem", "--mode", "queue,poll", "--iterations", "10"];
    let table = tandem(&arguments).assert_status(0).text();
    ["\nqueue ", "\npoll "].iter().for_each(|row| assert_has(&table, row));
}

//! Makes one file of each format with a given binary. Each run works in a folder of its own and
//! names its files relative to that, so a sample holds no path of the host.

use std::process::Stdio;

use nix::sched::sched_getcpu;
use tandem::{Broker, Ivshmem, IvshmemPeer, Mode};

use crate::support::mailbox::{End, TXDONE};
use crate::support::process::{Finished, Process, command};
use crate::support::puppet::{POWER_OFF, PUPPET, Puppet, poke};
use crate::support::{PROBE, Scratch};

/// A binary, and a folder for it to work in that has the guests `probe` and `puppet`.
pub struct Workplace {
    binary: String,
    pub folder: Scratch,
}

impl Workplace {
    pub fn new(binary: &str) -> Self {
        let folder = Scratch::new();
        std::fs::copy(PROBE, folder.path("probe")).unwrap();
        std::fs::copy(PUPPET, folder.path("puppet")).unwrap();
        Self { binary: binary.into(), folder }
    }

    /// `arguments` is split at white space.
    pub fn command(&self, arguments: &str) -> std::process::Command {
        let mut command = command(&self.binary, &Vec::from_iter(arguments.split_whitespace()));
        command.current_dir(self.folder.path(""));
        command
    }

    pub fn start(&self, arguments: &str) -> Process {
        Process::spawn(&mut self.command(arguments))
    }

    pub fn run(&self, arguments: &str) -> Finished {
        Process::spawn(self.command(arguments).stdin(Stdio::null())).finish()
    }

    pub fn puppet(&self, arguments: &str) -> Puppet {
        Puppet::ready(self.start(&format!("--kernel puppet {arguments}")))
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path(name)).unwrap()
    }
}

fn power_off(mut guest: Puppet) {
    guest.0.send(poke(POWER_OFF));
    guest.0.finish().assert_status(0);
}

type Maker = fn(&Workplace) -> String;

/// Each file in stored/ that the binary makes, and how.
pub const SAMPLES: [(&str, Maker); 8] = [
    ("result.json", result),
    ("result-failed.json", failed_result),
    ("trace.json", trace),
    ("control.jsonl", control_answers),
    ("junit-passed.xml", |place| junit(place, "--kernel probe", 0)),
    ("junit-failed.xml", failed_junit),
    ("junit-error.xml", |place| junit(place, "--kernel missing", 125)),
    ("pingpong.jsonl", pingpong),
];

/// With both kinds of link and some tuning, so that lists have items and few fields are null.
fn result(place: &Workplace) -> String {
    let server = place.folder.path("server");
    let _broker = Broker::builder(&server).start().unwrap();
    let _peer = IvshmemPeer::join(&Ivshmem::socket(&server)).unwrap();
    let cpu = sched_getcpu().unwrap();
    power_off(place.puppet(&format!(
        "--result result --mbox-peer link,mode=simple --ivshmem server \
         --pin {cpu} --host-halt-poll 100us --huge-pages off"
    )));
    place.read("result")
}

fn failed_result(place: &Workplace) -> String {
    place.run("--kernel missing --result result").assert_status(125);
    place.read("result")
}

/// With an event of each kind.
fn trace(place: &Workplace) -> String {
    let start = || End::of(place.puppet("--mbox-peer link --trace trace"), 1, Mode::Both);
    let (mut sender, mut receiver) = (start(), start());
    sender.await_link(1 << 16 | 1);
    receiver.open([0], 1);
    sender.ring(5, 0);
    receiver.expect(0);
    // The vector for TX_DONE of channel 2 is masked, so this one is held until it is polled.
    sender.ring(5, 5);
    assert_eq!(receiver.get(TXDONE), 1 << 2);
    power_off(sender.guest);
    receiver.await_link(1 << 16);
    power_off(receiver.guest);
    place.read("trace")
}

/// One answer a line: to each command, and to a request that is refused.
fn control_answers(place: &Workplace) -> String {
    let _guest = place.puppet("--control control --mbox-peer link,mode=simple");
    let mut client = place.start("ctl control");
    let mut ask = |request: &str| {
        client.send(format!("{request}\n"));
        client.stdout.until("\n") + "\n"
    };
    let mut answers = String::new();
    answers += &ask(r#"{"command":"inject","channel":3,"event":"data","word":7,"mailbox":0}"#);
    answers += &ask(r#"{"command":"inject","channel":1,"event":"tx_done"}"#);
    answers += &ask(r#"{"command":"inject","channel":8}"#);
    for name in ["status", "registers", "vectors", "counters", "pause", "resume", "stop"] {
        answers += &ask(&format!(r#"{{"command":"{name}"}}"#));
    }
    answers
}

fn junit(place: &Workplace, guests: &str, status: i32) -> String {
    place.run(&format!("pair --junit report {guests}")).assert_status(status);
    place.read("report")
}

/// Guest b crashes, so guest a is skipped.
fn failed_junit(place: &Workplace) -> String {
    // The puppet's entry begins with `lgdt`, which becomes `ud2`.
    let mut crasher = std::fs::read(PUPPET).unwrap();
    let entry = crasher.windows(3).position(|bytes| bytes == b"\x0f\x01\x15").unwrap();
    crasher[entry..entry + 2].copy_from_slice(b"\x0f\x0b");
    place.folder.file("crasher", crasher);
    junit(place, "--a-kernel puppet --b-kernel crasher", 123)
}

/// The default rows on a mailbox, and one on ivshmem.
fn pingpong(place: &Workplace) -> String {
    let rows = |more| {
        place.run(&format!("pingpong --json --iterations 10 {more}")).assert_status(0).text()
    };
    rows("") + &rows("--ivshmem --mode both")
}

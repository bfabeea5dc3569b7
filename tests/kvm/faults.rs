//! `--fault` and `--chaos` on freestanding guests.

use std::time::{Duration, Instant};

use serde_json::json;
use tandem::{
    Builder, Event, Fault, Guest, HostPeer, Link, Mode, RpmsgPeer, System, SystemLink, Vm,
};

use crate::support::process::{tandem, tandem_with_result};
use crate::support::relay::{RELAY, relay, tables};
use crate::support::rpmsg::{ECHO, FIRMWARE, ask, tell};
use crate::support::system::Project;
use crate::support::{MODES, PATIENCE, Scratch, WORKLOADS, assert_has, count, eventually};

fn with(guest: Builder, faults: &[&str]) -> Builder {
    faults.iter().map(|it| it.parse::<Fault>().unwrap()).fold(guest, Builder::fault)
}

/// A guest that says which events it gets.
struct Listener(Vm, HostPeer);

impl Listener {
    fn new(mode: Mode, faults: &[&str]) -> Self {
        let link = Link::local().mode(mode);
        let peer = HostPeer::join(&link).unwrap();
        let guest = with(relay("count").link(link), faults).start().unwrap();
        guest.wait_for("ready\n", PATIENCE).unwrap();
        Self(guest, peer)
    }

    fn signal(&self, event: Event) -> &Self {
        self.1.signal(event).unwrap();
        self
    }

    #[track_caller]
    fn hears(&self, lines: &str) -> &Self {
        assert_eq!(self.0.wait_for(lines, PATIENCE).unwrap(), lines);
        self
    }

    /// Channel 2 is left alone, and the guest looks at the others before it looks there again.
    #[track_caller]
    fn hears_nothing(&self) -> &Self {
        (0..2).for_each(|_| _ = self.signal(Event::Data(2)).hears("data 2\n"));
        self
    }

    fn struck(&self) -> Vec<String> {
        self.0.faults().iter().map(Fault::to_string).collect()
    }
}

#[test]
fn the_nth_event_of_a_channel_is_dropped_repeated_or_followed_by_one_that_nobody_sent() {
    for mode in MODES {
        let faults = ["drop,channel=0,at=2", "duplicate,event=tx_done,channel=1,time=200ms,at=1"];
        let guest = Listener::new(mode, &faults);
        guest.signal(Event::Data(0)).hears("data 0\n").signal(Event::Data(0)).hears_nothing();
        guest.signal(Event::Data(0)).hears("data 0\n");
        guest.signal(Event::TxDone(1)).hears("tx_done 1\n");
        let again = ["duplicate,event=tx_done,channel=1,at=1,time=200ms"];
        assert_eq!(guest.struck(), [&["drop,event=data,channel=0,at=2"][..], &again].concat());

        let guest = Listener::new(mode, &["invent,event=tx_done,channel=1,at=2"]);
        guest.signal(Event::Data(0)).hears("data 0\n").signal(Event::Data(0));
        guest.0.wait_for("tx_done 1\n", PATIENCE).unwrap();
    }
    // The second of a duplicate must not merge with the first, however slow the host is.
    let guest = Listener::new(Mode::Both, &["duplicate,every=1"]);
    let mut heard = 0;
    for sent in 1.. {
        guest.signal(Event::Data(0)).hears("data 0\n");
        heard += 1 + u32::from(guest.0.wait_for("data 0\n", Duration::from_millis(500)).is_ok());
        if heard > sent {
            break;
        }
        assert!(sent < 200, "no event came twice");
    }
}

#[test]
fn an_event_that_is_held_back_waits_for_its_time_or_for_another_event() {
    for mode in MODES {
        let faults = ["merge,channel=0,at=1,time=1h", "reorder,channel=1,time=1h", "withhold,at=2"];
        let guest = Listener::new(mode, &faults[..1]);
        guest.signal(Event::Data(0)).hears_nothing();
        guest.signal(Event::Data(0)).hears("data 0\n").hears_nothing();

        let guest = Listener::new(mode, &faults[1..]);
        guest.signal(Event::TxDone(0)).hears("tx_done 0\n");
        (0..3).for_each(|_| _ = guest.signal(Event::TxDone(0)).hears_nothing());
        guest.signal(Event::Data(1));
        eventually("it is held", || guest.struck().len() == 2);
        assert_eq!(guest.0.mailboxes().unwrap()[0].registers.istatus, 0);
        guest.signal(Event::Data(0)).0.wait_for("data 1\n", PATIENCE).unwrap();

        for fault in ["delay,time=50ms", "withhold,event=data,time=50ms", "stall,time=50ms"] {
            let (guest, sent) = (Listener::new(mode, &[fault]), Instant::now());
            guest.signal(Event::Data(0)).hears("data 0\n");
            assert!(sent.elapsed() >= Duration::from_millis(50), "{fault}");
        }
    }
}

#[test]
fn a_guest_restarts_at_the_nth_event_once_and_never_sees_it() {
    for mode in MODES {
        let guest = Listener::new(mode, &["restart,channel=0,at=2"]);
        guest.signal(Event::Data(0)).hears("data 0\n").signal(Event::Data(0)).hears("ready\n");
        guest.hears_nothing();
        (0..2).for_each(|_| _ = guest.signal(Event::Data(0)).hears("data 0\n"));
        assert_eq!((guest.0.stats().boots, guest.1.attachments()), (2, 2));
    }
}

#[test]
fn firmware_meets_corrupt_rings_and_a_peer_that_keeps_its_buffers() {
    let start = |fault| {
        let link = Link::local();
        let host = RpmsgPeer::host(&link).unwrap();
        let firmware = Guest::builder(FIRMWARE).memory_bytes(8 << 20).link(link);
        (with(firmware, &[fault]).start().unwrap(), host)
    };
    for fault in ["corrupt_index,every=1", "corrupt_descriptor,every=1"] {
        // The firmware may take a message before its kick, and so before the damage.
        let (guest, host) = start(fault);
        eventually("the firmware finds the damage", || {
            let _ = host.send(0x500, ECHO, b"hello", Duration::from_millis(10));
            let _ = host.receive(0x500, Duration::from_millis(10));
            guest.console().last_lines(1) == ["corrupt"]
        });
        assert!(guest.faults()[0].to_string().starts_with(&fault[..12]));
    }
    let (guest, host) = start("withhold_buffers,at=20");
    eventually("the host runs out of buffers", || {
        let _ = host.receive(0x500, Duration::from_millis(1));
        host.send(0x500, ECHO, b"hello", Duration::from_millis(1)).is_err()
            && !guest.faults().is_empty()
    });
    let (_guest, host) = start("delay,time=1ms");
    tell(&host, b"a");
    host.receive(0x500, PATIENCE).unwrap();
    ask(&host, b"b");
}

#[test]
fn a_late_doorbell_stands_in_the_result_and_the_trace_with_its_command() {
    let scratch = Scratch::new();
    let trace = scratch.path("trace");
    let pair = ["pair", "--ivshmem", "--kernel", RELAY, "--memory", "4", "--cmdline", "ivshmem 9"];
    let faults = ["--a-fault", "delay,time=1h,at=3"];
    let reports = ["--trace", &trace, "--timeout", "1", "--no-shrink"];
    let finished = tandem_with_result(&[&pair[..], &faults, &reports].concat());
    assert_has(
        &finished.assert_status(124).stderr,
        "tandem: 1 fault struck\ntandem: to repeat it: ",
    );
    let result = &finished.result;
    let text = "delay,event=data,channel=0,at=3,time=1h,guest=a";
    let expected = json!([{
        "action": "delay", "event": "data", "channel": 0, "at": 3, "time": "1h", "guest": "a", "text": text,
    }]);
    assert_eq!([&result["faults"], &result["guests"]["a"]["faults"]], [&expected; 2]);
    assert_has(
        result["replay"].as_str().unwrap(),
        "--cmdline 'ivshmem 9' --a-fault delay,time=1h,at=3",
    );
    assert_has(&tandem(&["trace", &trace, "--kind", "fault"]).text(), &format!("fault {text}"));
}

#[test]
fn a_fault_that_is_meant_for_nobody_is_refused() {
    for (fault, cause) in [
        ("drop,guest=c", "guest \"c\""),
        ("drop,remote=fw", "remote processor \"fw\""),
        ("drop,link=1", "no link \"1\""),
        ("drop,channel=8", "channels 0 to 7"),
    ] {
        Project::new(&tables("relay 1", "")).run(&["--fault", fault]).assert_refused(&[cause]);
    }
    let two_seeds =
        format!("seed = 1\n{}", tables("relay 1", "").replace("memory", "seed = 2\nmemory"));
    Project::new(&two_seeds).run(&[]).assert_refused(&["tandem.toml:5", "one seed"]);
    let unstruck = Project::new(&tables("relay 1", "")).run(&["--fault", "drop,at=2,link=bus"]);
    assert_eq!(unstruck.assert_status(0).stderr, "tandem: no fault has struck\n");
}

#[test]
fn a_seed_gives_the_same_faults_in_each_mode_and_from_the_file() {
    let struck = |top: &str, mode: Mode, options: &[&str]| {
        let file = format!("{top}\n{}", tables("relay 30", &format!("mode = '{mode}'")));
        let file = file
            .replace("memory", if options.is_empty() { "chaos = true\nmemory" } else { "memory" });
        let finished = Project::new(&file).run(options);
        let faults = finished.assert_status(0).result["faults"].as_array().unwrap();
        // A guest may power off before its last events have come.
        let early = faults.iter().filter(|it| it["at"].as_u64().unwrap() < 30);
        let texts = std::collections::BTreeSet::from_iter(early.map(|it| it["text"].to_string()));
        (finished.result["seed"].as_u64().unwrap(), texts)
    };
    let (seed, faults) = struck("", Mode::Both, &["--chaos"]);
    assert_eq!(struck(&format!("seed = {seed}"), Mode::Simple, &[]).1, faults);
    assert_eq!(
        struck("seed = 1", Mode::Receive, &["--chaos", "--seed", &seed.to_string()]).1,
        faults
    );
    assert!(!faults.is_empty() && struck("", Mode::Both, &["--chaos"]).1 != faults);
}

/// `scripts/soak` runs these at their full size.
mod long_counts {
    use super::*;

    fn survives_chaos(a: Builder, b: Builder) {
        let seeds = u64::from(count(12, 10_002) / 3);
        for (index, mode) in (0..).zip(MODES) {
            let link = SystemLink::mailbox(["a", "b"]).shm_bytes(1 << 20);
            let [a, b] = [&a, &b].map(|it| it.clone().memory_bytes(8 << 20).chaos(true));
            let system = System::builder().guest("a", a).guest("b", b).link("bus", link.mode(mode));
            let verdict = system.seed(index * seeds).timeout(PATIENCE).repeat(seeds).unwrap();
            let consoles = Vec::from_iter(verdict.members.iter().map(|it| &it.console));
            assert!(verdict.passed(), "{mode}, seed {:?}: {verdict}\n{consoles:#?}", verdict.seed);
            assert_eq!((verdict.runs, verdict.seed), (seeds, Some((index + 1) * seeds - 1)));
        }
    }

    #[test]
    fn the_kits_mailbox_survives_chaos() {
        survives_chaos(relay("relay 10").expect("PASS"), relay("relay 10").expect("PASS"));
    }

    #[test]
    fn the_kits_rpmsg_survives_chaos() {
        let firmware = Guest::builder(FIRMWARE);
        survives_chaos(firmware.clone().cmdline("300").expect("PASS"), firmware.fail_on("corrupt"));
    }

    #[test]
    fn the_queue_survives_chaos() {
        let end = |role| {
            Guest::builder(WORKLOADS).cmdline(format!("workload={role} count=300 size=512 pauses"))
        };
        survives_chaos(end("source").expect("doorbells"), end("sink").expect("messages 300"));
    }
}

#[test]
fn chaos_disturbs_ivshmem_too() {
    let guest = || relay("ivshmem 50").expect("PASS").chaos(true);
    let system = System::builder().guest("a", guest()).guest("b", guest()).seed(1);
    let verdict =
        system.link("bus", SystemLink::ivshmem(["a", "b"])).timeout(PATIENCE).run().unwrap();
    assert!(
        verdict.passed() && verdict.members.iter().all(|it| !it.faults.is_empty()),
        "{verdict}"
    );
}

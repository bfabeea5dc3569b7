//! `--trace`. contract.rs checks that a traced guest sees no difference.

use serde_json::Value;
use tandem::Mode;

use crate::support::mailbox::*;
use crate::support::node::node;
use crate::support::process::{Process, TANDEM, command, tandem};
use crate::support::puppet::{PUPPET, Verb};
use crate::support::{Scratch, assert_has};

/// The side and the name of each event but the link's, in the order of time.
fn steps(path: &str) -> Vec<(u64, String)> {
    let mut events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(events.iter().filter(|event| event["name"] == "thread_name").count(), 2);
    events.retain(|event| event["ph"] == "i" && event["cat"] != "link");
    events.sort_by(|one, other| one["ts"].as_f64().partial_cmp(&other["ts"].as_f64()).unwrap());
    events
        .iter()
        .map(|it| (it["args"]["side"].as_u64().unwrap(), it["name"].as_str().unwrap().into()))
        .collect()
}

#[test]
fn two_processes_trace_100_round_trips_into_one_file_in_order() {
    let scratch = Scratch::new();
    let trace = scratch.file("trace.json", "left from an earlier run");
    let (mut ping, mut echo, _link) = linked_with((Mode::Both, Mode::Both), &["--trace", &trace]);
    ping.open([0], 1);
    echo.open([0], 1);
    echo.echo();
    ping.guest.ask(Verb::Ping, 0, ping.bars[5], 100);
    ping.ring(5, 5);
    assert_eq!(echo.get(TXDONE), 1 << 2);
    ping.guest.power_off();
    echo.guest.power_off();

    let round_trip =
        [(0, "signal DATA 0"), (1, "deliver DATA 0"), (1, "signal DATA 0"), (0, "deliver DATA 0")];
    let polled = [(0, "signal TX_DONE 2"), (1, "hold TX_DONE 2"), (1, "poll TX_DONE 2")];
    let expected = round_trip
        .repeat(100)
        .into_iter()
        .chain(polled)
        .map(|(side, name)| (side, name.to_owned()));
    assert_eq!(steps(&trace), Vec::from_iter(expected));
}

#[test]
fn a_trace_that_cannot_be_written_is_refused() {
    for path in ["/missing/trace", "/dev/full"] {
        tandem(&["--kernel", PUPPET, "--trace", path]).assert_refused(&[path]);
    }
}

#[test]
fn a_disk_that_fills_leaves_a_valid_trace_and_fails_the_run() {
    let scratch = Scratch::new();
    let link = "[link.l]\nguests = ['a', 'b']\nshm = '4K'\n";
    let script = "send:1 await:1 ".repeat(100) + "off";
    let system = [node("a", &script, "expect_status = 0"), node("b", "echo:1", ""), link.into()];
    let (system, trace) = (
        scratch.file("system.toml", format!("version = 1\n{}", system.concat())),
        scratch.path("trace"),
    );
    for limit in [8192, 8250, 20_000] {
        let limit_option = format!("--fsize={limit}");
        let arguments = [&limit_option, TANDEM, "run", &system, "--trace", &trace];
        let finished = Process::spawn(&mut command("prlimit", &arguments)).finish();
        assert_has(&finished.assert_status(125).stderr, "cannot write the trace");
        let text = std::fs::read(&trace).unwrap();
        serde_json::from_slice::<Vec<Value>>(&text).unwrap();
        assert!(text.len() > limit - 300, "only {} of {limit} bytes are kept", text.len());
    }
}

//! `--control` and `tandem ctl`.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use tandem::Mode;

use crate::support::mailbox::*;
use crate::support::process::{Output, Process, TANDEM, command, tandem};
use crate::support::puppet::{PUPPET, Puppet, Verb};
use crate::support::{MODES, Scratch, assert_has};

fn controlled(scratch: &Scratch, mode: Mode) -> End {
    let link = format!("{},mode={mode}", scratch.path("link"));
    End::of(Puppet::start(&["--mbox-peer", &link, "--control", &scratch.path("ctl")]), 1, mode)
}

#[track_caller]
fn ctl(scratch: &Scratch, request: &str) -> Value {
    let socket = scratch.path("ctl");
    let arguments: Vec<_> = ["ctl", &socket].into_iter().chain(request.split(' ')).collect();
    serde_json::from_slice(&tandem(&arguments).assert_status(0).stdout).unwrap()
}

#[test]
fn an_injected_event_shows_everywhere_and_looking_consumes_nothing() {
    for mode in MODES {
        let scratch = Scratch::new();
        let mut end = controlled(&scratch, mode);
        end.open_all();
        end.mask(6, true);
        ctl(&scratch, "inject 3 --word 0xcafe");
        let vector = usize::try_from(end.vector(6)).unwrap();
        for _ in 0..2 {
            let registers = ctl(&scratch, "registers");
            let mailbox = &registers["mailboxes"][0];
            assert_eq!(
                [&mailbox["istatus"], &mailbox["ien"], &mailbox["data"][3]],
                [8, 0xff, 0xcafe]
            );
            assert!(
                registers["vcpus"][0]["rip"].as_str().unwrap().starts_with("0x10"),
                "{registers}"
            );
            let expected = json!({
                "address": 0xfee0_0000u32, "data": 0x40 + vector, "masked": true, "pending": true, "held": true, "live": false,
            });
            assert_eq!(ctl(&scratch, "vectors")["mailboxes"][0]["vectors"][vector], expected);
        }
        end.mask(6, false);
        end.expect(6);
        assert_eq!(end.get(data(3)), 0xcafe);
        ctl(&scratch, "inject 1 --event TX_DONE");
        end.expect(3);
        assert_eq!(ctl(&scratch, "counters")["mailboxes"][0]["signals_sent_by_vmm"], 1);

        let _peer = End::start(&scratch.path("link"), mode);
        end.await_link(1 << 16 | 1);
        let refused = tandem(&["ctl", &scratch.path("ctl"), "inject", "0", "--word", "5"]);
        assert_has(&refused.assert_status(125).stderr, "while a peer is attached");
    }
}

#[test]
fn a_run_can_be_paused_resumed_and_stopped() {
    let scratch = Scratch::new();
    let mut end = controlled(&scratch, Mode::Both);
    assert_eq!(std::fs::metadata(scratch.path("ctl")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(ctl(&scratch, "pause")["state"], "paused");
    let exits = ctl(&scratch, "counters")["port_exits"].clone();
    end.guest.begin(Verb::BootInfo, 0, 0);
    assert_eq!(
        ctl(&scratch, "status"),
        json!({ "ok": true, "version": 1, "state": "paused", "peers_attached": [false] })
    );
    ctl(&scratch, "registers");
    assert_eq!(ctl(&scratch, "counters")["port_exits"], exits);
    assert_eq!(ctl(&scratch, "resume")["state"], "running");
    end.guest.answer();

    tandem(&["--kernel", PUPPET, "--control", &scratch.path("ctl")])
        .assert_refused(&["another program listens"]);
    tandem(&["ctl", &scratch.path("link"), "status"]).assert_refused(&["no control socket"]);
    ctl(&scratch, "stop");
    end.guest.0.finish().assert_ended(143, "stopped");
    assert_eq!(scratch.names(), [""; 0]);
    tandem(&["ctl", &scratch.path("ctl"), "status"]).assert_refused(&["No such file"]);
}

#[test]
fn a_bad_request_gets_an_error_and_a_stalled_client_holds_up_nobody() {
    let scratch = Scratch::new();
    let end = controlled(&scratch, Mode::Both);
    let mut stalled = UnixStream::connect(scratch.path("ctl")).unwrap();
    stalled.write_all(b"{\"comm").unwrap();

    let mut client = Process::spawn(&mut command(TANDEM, &["ctl", &scratch.path("ctl")]));
    let requests = [
        ("\u{feff}{\"command\": \"status\"}\r\n\r", "running"),
        ("status", "bad request"),
        (r#"{"command": "reboot"}"#, "reboot"),
        (r#"{"command": "stop", "when": "later"}"#, "when"),
        (r#"{"command": "inject", "channel": 8}"#, "not 8"),
        (r#"{"command": "inject", "channel": 0, "mailbox": 1}"#, "no mailbox 1"),
    ];
    for (request, named) in requests {
        client.send(format!("{request}\n"));
        assert_has(&client.stdout.until("\n"), named);
    }
    client.child.stdin = None;
    client.finish().assert_status(125);

    stalled.write_all(&[b' '; 5000]).unwrap();
    Output::collect(stalled).until("at most 4096 bytes");
    end.guest.power_off();
}

#[test]
fn the_65th_client_is_told_why_it_is_refused() {
    let scratch = Scratch::new();
    let _end = controlled(&scratch, Mode::Both);
    let connect = || UnixStream::connect(scratch.path("ctl")).unwrap();
    let _clients = Vec::from_iter(std::iter::repeat_with(connect).take(64));
    let mut late = Process::spawn(&mut command(TANDEM, &["ctl", &scratch.path("ctl")]));
    // This is more than a pipe holds, so the client has connected when the write returns.
    late.send(format!("{}\n", " ".repeat(2 << 20)));
    // Clients are served in order, so the server has hung up on it before it sends its request.
    Output::collect(connect()).until("64 clients");
    late.send("{\"command\": \"status\"}\n");
    late.child.stdin = None;
    assert_has(&late.finish().assert_status(125).stderr, "64 clients are connected already");
}

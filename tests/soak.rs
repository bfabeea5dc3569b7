//! Minutes of traffic and of deaths. `scripts/soak` runs it; CI does not.

mod support;

use nix::sys::signal::Signal;
use support::mailbox::End;
use support::puppet::Verb;
use support::{MODES, Scratch, eventually};
use tandem::Mode;

fn join(scratch: &Scratch, mode: Mode) -> End {
    let mut end = End::start(&scratch.path("link"), mode);
    end.open([0], 1);
    end
}

/// Descriptors, and KiB of memory that is no file's.
fn held(end: &End) -> [usize; 2] {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", end.guest.0.child.id())).unwrap();
    let status = end.guest.0.proc("status");
    let memory =
        status.split_once("RssAnon:").and_then(|it| it.1.split_whitespace().next()?.parse().ok());
    [descriptors.count(), memory.unwrap()]
}

#[track_caller]
fn assert_flat(end: &End, [descriptors, memory]: [usize; 2]) {
    eventually("the descriptors are as many", || held(end)[0] == descriptors);
    assert!(held(end)[1] <= memory + 256, "{memory} KiB became {}", held(end)[1]);
}

/// Each ping waits for its answer, so a lost interrupt hangs, and a repeated one shows in a count.
fn exchange(pinger: &mut End, echo: &mut End, times: u32) {
    let before = [pinger.guest.counts()[0], echo.guest.counts()[0]];
    pinger.guest.ask(Verb::Ping, 0, pinger.bars[5], times.into());
    assert_eq!([pinger.guest.counts()[0], echo.guest.counts()[0]], before.map(|it| it + times));
}

#[test]
#[ignore = "takes minutes; scripts/soak runs it"]
fn a_million_round_trips_in_each_mode() {
    for mode in MODES {
        let scratch = Scratch::new();
        let [mut pinger, mut echo] = [(); 2].map(|()| join(&scratch, mode));
        echo.echo();
        exchange(&mut pinger, &mut echo, 10_000);
        let at_first = [held(&pinger), held(&echo)];
        (0..99).for_each(|_| exchange(&mut pinger, &mut echo, 10_000));
        assert_eq!([pinger.guest.counts()[0], echo.guest.counts()[0]], [1_000_000; 2]);
        [&pinger, &echo].into_iter().zip(at_first).for_each(|(end, held)| assert_flat(end, held));
    }
}

#[test]
#[ignore = "takes minutes; scripts/soak runs it"]
fn a_thousand_kills_and_rejoins_in_each_mode() {
    for mode in MODES {
        let scratch = Scratch::new();
        let (mut survivor, mut at_first) = (join(&scratch, mode), None);
        for round in 1..=1001 {
            let mut victim = join(&scratch, MODES[round % 3]);
            victim.echo();
            survivor.await_link((round as u64) << 16 | 1);
            exchange(&mut survivor, &mut victim, 10);
            match round {
                1001 => assert_flat(&survivor, at_first.unwrap()),
                10 => at_first = Some(held(&survivor)),
                _ => {}
            }
            victim.guest.0.signal(Signal::SIGKILL);
        }
    }
}

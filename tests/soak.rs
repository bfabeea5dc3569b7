//! Minutes of traffic, of deaths and of restarts. `scripts/soak` runs it; CI does not.

mod support;

use nix::sys::signal::Signal;
use support::mailbox::End;
use support::puppet::Verb;
use support::restarts::restart_under_traffic;
use support::{MODES, Scratch};
use tandem::Mode;

fn join(scratch: &Scratch, mode: Mode) -> End {
    let mut end = End::start(&scratch.path("link"), mode);
    end.open([0], 1);
    end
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
        let at_first = [pinger.guest.0.held(), echo.guest.0.held()];
        (0..99).for_each(|_| exchange(&mut pinger, &mut echo, 10_000));
        assert_eq!([pinger.guest.counts()[0], echo.guest.counts()[0]], [1_000_000; 2]);
        [&pinger, &echo]
            .into_iter()
            .zip(at_first)
            .for_each(|(end, held)| end.guest.0.assert_holds_no_more_than(held));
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
                1001 => survivor.guest.0.assert_holds_no_more_than(at_first.unwrap()),
                10 => at_first = Some(survivor.guest.0.held()),
                _ => {}
            }
            victim.guest.0.signal(Signal::SIGKILL);
        }
    }
}

#[test]
#[ignore = "takes minutes; scripts/soak runs it"]
fn a_thousand_restarts_under_traffic_in_each_mode() {
    for mode in MODES {
        restart_under_traffic(mode, 1000);
    }
}

//! One end of a link restarts again and again under traffic, beside an end that stays.

use std::time::{Duration, Instant};

use tandem::Mode;

use super::control::Control;
use super::mailbox::*;
use super::puppet::{PORT, Puppet, Verb, order, poke};
use super::{Scratch, eventually};

/// Neither end lets this channel interrupt, so its signals stay held, and show in ISTATUS.
const TRAP: u64 = 7;

/// Restarts an end `rounds` times, at random moments and in three ways.
pub fn restart_under_traffic(mode: Mode, rounds: u64) {
    let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(rounds));
    let (link, socket) = (format!("{},mode={mode}", scratch.path("link")), scratch.path("ctl"));
    let arguments = ["--mbox-peer", &link, "--control", &socket, "--on-reset", "restart"];
    let mut restarter = End::of(Puppet::start(&arguments), 1, mode);
    let mut survivor = End::start(&scratch.path("link"), mode);
    survivor.open([0, LINK_CHANGE], IEN_LINK | 1);
    survivor.echo();
    let mut control = Control::connect(&socket);

    let (mut boots, mut at_first, mut rounds_in_traffic) = (1, None, 0);
    for round in 1..=rounds {
        restarter.open([0], 1);
        restarter.guest.write(4, restarter.bars[2], round);
        restarter.ring(5, 2 * TRAP);
        survivor.ring(5, 2 * TRAP);
        for end in [&mut restarter, &mut survivor] {
            assert_ne!(end.get(ISTATUS) & 1 << TRAP, 0, "the trap is set");
        }
        let before = survivor.guest.counts();

        let is_own_reset = round % 4 == 0;
        let pings = if is_own_reset { random.u64(1..20) } else { u64::MAX };
        restarter.guest.begin(Verb::Ping, restarter.bars[5], pings);
        if is_own_reset {
            restarter.guest.0.send(poke((PORT | 0x601, 1)));
        } else {
            // The console outlives the boot, so the new one would get what is unread of the order.
            eventually("the traffic has begun", || survivor.guest.counts()[0] > before[0]);
            spin_for(Duration::from_micros(random.u64(..5000)));
            control.tell("restart");
        }
        restarter.guest.0.stdout.until("puppet\n");
        boots += 1;
        // A second restart meets a boot that has hardly begun, and the survivor may see both as one.
        if round % 4 == 1 {
            control.tell("restart");
            control.tell("restart");
            boots += 2;
            // How much of its greeting the boot in between printed is chance, so skip to an answer.
            restarter.guest.0.send(order(Verb::Read, 4, 0xd000_0000, 0));
            restarter.guest.0.stdout.until_bytes(&ONES.to_le_bytes());
        }

        survivor.await_link(boots << 16 | 1);
        let after = survivor.guest.counts();
        rounds_in_traffic += u64::from(after[0] > before[0] + 2);
        let link_vector = usize::try_from(survivor.vector(LINK_CHANGE)).unwrap();
        eventually("the survivor is interrupted for the change", || {
            survivor.guest.counts()[link_vector] > before[link_vector]
        });
        assert_eq!(
            restarter.get(ISTATUS) & 1 << TRAP,
            0,
            "a signal for the old boot, round {round}"
        );
        assert_eq!(
            survivor.get(ISTATUS) & 1 << TRAP,
            0,
            "a signal from the old boot, round {round}"
        );
        assert_eq!(restarter.get(TXDONE), 0, "an answer to the old boot, round {round}");
        assert_eq!(restarter.guest.read(4, restarter.bars[2]), round, "the memory stays");
        assert_eq!((restarter.get(LINK), restarter.get(CFG) >> 16), (1 << 16 | 1, 0));
        // The allocator takes some hundred restarts to reach its steady size.
        if round == rounds / 2 {
            at_first = Some([&restarter, &survivor].map(|end| end.guest.0.held()));
        }
    }
    assert!(rounds_in_traffic >= rounds / 8, "only {rounds_in_traffic} rounds had traffic");
    for (end, held) in [&restarter, &survivor].into_iter().zip(at_first.unwrap()) {
        end.guest.0.assert_holds_no_more_than(held);
    }
    assert_eq!(restarter.guest.power_off().result["boots"], boots);
    assert_eq!(survivor.guest.power_off().result["mailboxes"][0]["peer_attachments"], boots);
}

/// Picks a moment. A sleep would be too coarse for that.
fn spin_for(time: Duration) {
    let end = Instant::now() + time;
    while Instant::now() < end {
        std::thread::yield_now();
    }
}

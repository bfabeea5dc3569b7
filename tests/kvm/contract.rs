//! Every register and every rule of masking, in all nine pairings of modes.

use tandem::Mode::{self, Both, Receive, Simple};

use crate::support::mailbox::*;
use crate::support::{MODES, Scratch};

macro_rules! pairings {
    ($($name:ident: $sender:ident $receiver:ident,)*) => {$(
        #[test]
        fn $name() {
            check_pairing($sender, $receiver, &[]);
        }
    )*};
}

pairings! {
    simple_to_simple: Simple Simple,
    simple_to_receive: Simple Receive,
    simple_to_both: Simple Both,
    receive_to_simple: Receive Simple,
    receive_to_receive: Receive Receive,
    receive_to_both: Receive Both,
    both_to_simple: Both Simple,
    both_to_receive: Both Receive,
    both_to_both: Both Both,
}

#[test]
#[ignore = "too slow for the quick tier; scripts/test runs it"]
fn a_traced_guest_sees_no_difference() {
    let scratch = Scratch::new();
    check_pairing(Both, Both, &["--trace", &scratch.path("trace")]);
    check_pairing(Receive, Simple, &["--trace", &scratch.path("trace")]);
}

fn check_pairing(sender: Mode, receiver: Mode, arguments: &[&str]) {
    let (mut from, mut to, _scratch) = linked_with((sender, receiver), arguments);
    for (side, end) in (0..).zip([&mut from, &mut to]) {
        registers_after_reset(end, side);
        end.open_all();
    }
    for moved in [false, true] {
        if moved {
            from.move_bars();
            to.move_bars();
        }
        assert_eq!(to.guest.read(8, to.bars[2] + 0x1f_fff8), u64::from(moved) * 7);
        from.guest.write(8, from.bars[2] + 0x1f_fff8, 7);
        assert_eq!(to.guest.read(8, to.bars[2] + 0x1f_fff8), 7);
        stray_accesses_do_nothing(&mut from, &mut to);
        for channel in 0..8 {
            words_arrive(&mut from, &mut to, channel);
            doorbells_ring(&mut from, &mut to, channel);
            each_mask_holds(&mut from, &mut to, 2 * channel);
            each_mask_holds(&mut from, &mut to, 2 * channel + 1);
            polling_consumes(&mut from, &mut to, channel);
        }
    }
    if to.is_simple() {
        one_interrupt_serves_all_enabled_channels(&mut from, &mut to);
    }
    for end in [from, to] {
        assert_quiet(end);
    }
}

/// Masking waits for interrupts on their way, so a late extra one shows here.
fn assert_quiet(mut end: End) {
    end.set_config(2, end.msix, MSIX_ENABLE | FUNCTION_MASK);
    assert_eq!(end.pending(), 0);
    end.expect_nothing();
    end.guest.power_off();
}

fn registers_after_reset(end: &mut End, side: u64) {
    let mode = MODES.iter().position(|&mode| mode == end.mode).unwrap() as u64 + 1;
    let expected =
        [8 | mode << 8 | side << 16, 0, if end.is_simple() { 0 } else { 0xff }, 1 << 16 | 1, 0];
    for register in [CFG, ISTATUS, LINK, TXDONE] {
        end.set(register, ONES);
    }
    assert_eq!([CFG, ISTATUS, IEN, LINK, TXDONE].map(|register| end.get(register)), expected);
    end.set(IEN, ONES);
    assert_eq!(end.get(IEN), IEN_LINK | 0xff);
    assert_eq!(end.config(2, end.msix), end.vector(LINK_CHANGE));
    assert_eq!(end.guest.read(4, end.entry(LINK_CHANGE) + 12), 1);
}

fn stray_accesses_do_nothing(from: &mut End, to: &mut End) {
    let unlisted = [0x14, 0x1c, 0x28, 0x3c, 0x120, 0x124, 0x3fc].map(|offset| (4, offset));
    let misshapen = [
        (1, IEN),
        (2, IEN),
        (8, IEN),
        (1, data(0)),
        (2, data(0)),
        (8, data(0)),
        (4, data(0) + 1),
        (2, ack(3)),
    ];
    for (width, offset) in unlisted.into_iter().chain(misshapen) {
        from.guest.write(width, from.bars[0] + offset, 1);
        assert_eq!(from.guest.read(width, from.bars[0] + offset), u64::MAX >> (64 - 8 * width));
    }
    assert_eq!([from.get(IEN), from.get(ack(0))], [0xff, ONES]);
    assert_eq!([to.get(ISTATUS), to.get(TXDONE)], [0, 0]);
    to.expect_nothing();
}

/// A live event shows in the status registers in `simple` alone.
#[track_caller]
fn takes_tx_done(end: &mut End, channel: u64) {
    end.expect(2 * channel + 1);
    assert_eq!([end.get(TXDONE), end.get(TXDONE)], [u64::from(end.is_simple()) << channel, 0]);
}

#[track_caller]
fn reads_word(from: &mut End, to: &mut End, channel: u64) -> u64 {
    let word = to.get(data(channel));
    assert_eq!(to.get(ISTATUS), 0);
    takes_tx_done(from, channel);
    word
}

fn words_arrive(from: &mut End, to: &mut End, channel: u64) {
    // With nothing waiting, a read still acknowledges.
    assert_eq!(reads_word(from, to, channel), 1);
    // Half of the channels keep their fast path until the BARs have moved.
    let is_plain = channel.is_multiple_of(2) && from.bars[2] <= ONES;
    for word in if is_plain { vec![1] } else { vec![1, 0xcafe_0000 + channel, 0, 1] } {
        from.set(data(channel), word);
        to.expect(2 * channel);
        assert_eq!(to.get(ISTATUS), u64::from(to.is_simple()) << channel);
        assert_eq!(reads_word(from, to, channel), word);
    }
}

fn doorbells_ring(from: &mut End, to: &mut End, channel: u64) {
    let answers = [to.bars[4] + 8 * channel + 4, to.bars[5] + 8 * channel + 4];
    let acks = [1, 9].map(|value| (to.bars[0] + ack(channel), value));
    for (bar, (address, value)) in
        [4, 5, 4, 5].into_iter().zip(answers.map(|at| (at, 5)).into_iter().chain(acks))
    {
        from.ring(bar, 2 * channel);
        to.expect(2 * channel);
        to.guest.write(4, address, value);
        assert_eq!(to.get(ISTATUS), 0);
        takes_tx_done(from, channel);
    }
    assert_eq!(reads_word(from, to, channel), 1, "a doorbell changed the word");
}

fn each_mask_holds(from: &mut End, to: &mut End, event: u64) {
    type Mask = fn(&mut End, u64, bool);
    let masks: [(bool, Mask); 5] = [
        (true, |end, event, on| end.mask(event, on)),
        (true, |end, _, on| {
            end.set_config(2, end.msix, MSIX_ENABLE | (FUNCTION_MASK * u64::from(on)))
        }),
        (false, |end, _, on| end.set_config(2, end.msix, MSIX_ENABLE * u64::from(!on))),
        (false, |end, _, on| end.set_config(2, COMMAND, DECODE | (BUS_MASTER * u64::from(!on)))),
        (false, |end, event, on| end.set(IEN, 0xff ^ (u64::from(on) << (event / 2)))),
    ];
    let (channel, is_data) = (event / 2, event.is_multiple_of(2));
    for (is_msix_mask, mask) in masks {
        mask(to, event, true);
        from.ring(5, event);
        from.ring(4, event);
        assert_eq!(to.pending(), u64::from(is_msix_mask) << to.vector(event));
        assert_eq!(to.get(ISTATUS), u64::from(is_data) << channel);
        to.expect_nothing();
        mask(to, event, false);
        to.expect(event);
        assert_eq!(to.pending(), 0);
        if to.is_simple() && is_data {
            to.set(ack(channel), 1);
            takes_tx_done(from, channel);
        }
        assert_eq!(to.get(TXDONE), u64::from(to.is_simple() && !is_data) << channel);
    }
}

fn polling_consumes(from: &mut End, to: &mut End, channel: u64) {
    to.set(IEN, 0xff ^ 1 << channel);
    to.mask(2 * channel, true);
    from.set(data(channel), 1);
    from.set(ack(channel), 1);
    assert_eq!(to.pending(), 0, "IEN holds it too, so it is not pending");
    assert_eq!([to.get(ISTATUS), to.get(ISTATUS)], [1 << channel; 2]);
    assert_eq!([to.get(TXDONE), to.get(TXDONE)], [1 << channel, 0]);

    to.set(ack(channel), 1);
    takes_tx_done(from, channel);
    to.ring(5, 2 * channel + 1);
    takes_tx_done(from, channel);
    assert_eq!(
        to.get(ISTATUS),
        u64::from(!to.is_simple()) << channel,
        "ACK consumes in `simple` alone"
    );
    assert_eq!(reads_word(from, to, channel), 1);

    to.mask(2 * channel, false);
    to.set(IEN, 0xff);
    to.expect_nothing();
}

fn one_interrupt_serves_all_enabled_channels(from: &mut End, to: &mut End) {
    to.set(IEN, 0b011);
    to.mask(0, true);
    [0, 2, 4].into_iter().for_each(|event| from.ring(5, event));
    to.mask(0, false);
    to.expect(0);
    // Channel 2 was disabled, so its interrupt is still to come. The others have had theirs, though
    // their status bits stay set.
    to.set(IEN, 0b111);
    to.expect(4);
    to.set(IEN, 0);
    to.set(IEN, 0xff);
    assert_eq!(to.get(ISTATUS), 0b111);
    to.expect_nothing();
    // A further signal interrupts again, although its bit is still set.
    from.ring(5, 0);
    to.expect(0);
}

#[test]
fn events_wait_for_a_guest_that_has_not_started() {
    for mode in MODES {
        let scratch = Scratch::new();
        let mut early = End::start(&scratch.path("link"), mode);
        assert_eq!(early.get(LINK), 0);
        early.set(data(3), 77);
        let mut late = End::start(&scratch.path("link"), mode);
        late.open_all();
        late.expect(6);
        assert_eq!(late.get(data(3)), 77);
        assert_quiet(late);
    }
}

#[test]
fn a_link_change_is_an_event_like_the_others() {
    for mode in MODES {
        let scratch = Scratch::new();
        let socket = scratch.path("link");
        let mut end = End::start(&socket, mode);
        end.open([LINK_CHANGE], IEN_LINK);
        let peer = End::start(&socket, mode);
        end.expect(LINK_CHANGE);
        assert_eq!(end.get(LINK), 1 << 16 | 1);

        end.mask(LINK_CHANGE, true);
        peer.guest.power_off();
        crate::support::eventually("the change is pending", || {
            end.pending() == 1 << end.vector(LINK_CHANGE)
        });
        end.expect_nothing();
        end.mask(LINK_CHANGE, false);
        end.expect(LINK_CHANGE);
        assert_eq!(end.get(LINK), 1 << 16);

        end.set(IEN, 0);
        let _peer = End::start(&socket, mode);
        end.await_link(2 << 16 | 1);
        end.set(IEN, IEN_LINK);
        assert_quiet(end);
    }
}

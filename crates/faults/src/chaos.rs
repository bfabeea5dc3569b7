//! The disturbances that a correct driver must bear.

use std::time::Duration;

use tandem_spec::{Fault, FaultAction, FaultEvent, FaultSpec};

use crate::split_mix::SplitMix64;

/// From about a round trip on hardware to many in the emulated host.
const MICROSECONDS: [u64; 9] = [50, 100, 200, 500, 1_000, 2_000, 5_000, 10_000, 20_000];

/// The same fault with the longest delay that chaos uses. A race that a short delay exposes only now
/// and then is more likely to show with a long one.
pub fn at_its_longest(Fault(fault): &Fault) -> Fault {
    let [.., longest] = MICROSECONDS.map(Duration::from_micros);
    Fault(FaultSpec { time: fault.time.map(|time| time.max(longest)), ..fault.clone() })
}

/// The fault that chaos injects at this event, if any. `for_run` is seeded once for a processor's
/// run, and `for_event` anew for each event.
pub(crate) fn choose(
    mut for_run: SplitMix64,
    mut for_event: SplitMix64,
    event: FaultEvent,
    count: u64,
) -> Option<(FaultAction, Duration)> {
    use FaultAction::{Delay, Merge, Reorder, Stall};
    // Some races need one fault among calm events, and others many, so runs differ in that. Faults
    // thin out with the count, or a long test would take far longer and run into its timeout.
    let density = for_run.pick(&[1.0, 4.0, 16.0]);
    if !for_event.comes_up(f64::min(0.5, density / (count as f64 + 4.0))) {
        return None;
    }
    let actions: &[_] = match event {
        FaultEvent::Data | FaultEvent::TxDone => &[Delay, Merge, Reorder, Stall],
        _ => &[Stall],
    };
    let action = for_event.pick(actions);
    Some((action, Duration::from_micros(for_event.pick(&MICROSECONDS))))
}

//! The text of a fault.

use tandem_spec::Fault;

use crate::input::Input;

/// What is accepted reads the same from its own text.
pub fn fault(bytes: &[u8]) -> bool {
    let input = &mut Input(bytes);
    let mut text =
        String::from(input.pick(&["drop", "Delay", "invent", "stall", "corrupt-index", ""]));
    for _ in 0..input.pick(&[0, 1, 2, 3]) {
        text +=
            input.pick(&[",at=", ", TIME =", ",chance=", ",channel=", ",event=", ",link=", ","]);
        text += input.pick(&["1", "7", "0.5", "3ms", "1e-320", "50%", "tx_done", "arrival", "-0"]);
        if input.one_in(8) {
            text += &String::from_utf8_lossy(&input.0[..input.0.len().min(3)]);
        }
    }
    let Ok(fault) = text.parse::<Fault>() else { return false };
    assert_eq!(fault.to_string().parse(), Ok(fault));
    true
}

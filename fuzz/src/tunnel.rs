//! The channel to the emulated host.

use std::io;

use tandem_emulator::tunnel::Tunnel;

use crate::input::Input;

/// Any frames end in an error, and never in a wait.
pub fn tunnel(bytes: &[u8]) -> bool {
    let (input, mut frames, mut opened) = (&mut Input(bytes), Vec::new(), Vec::new());
    for _ in 0..input.below(40) {
        let payload = input.bytes(20);
        let header = [
            input.pick(&[0, 1, 1, 2, 2, 2, 3, 4, 5]),
            input.pick(&[1, 2]),
            u32::try_from(payload.len()).unwrap(),
        ];
        let mut frame = [header.map(u32::to_le_bytes).as_flattened(), &payload].concat();
        if input.one_in(8) {
            input.spoil(&mut frame, 1);
        }
        frames.extend(frame);
    }
    let error = Tunnel::new(io::sink()).serve(&frames[..], || {}, |it| opened.push(it));
    assert!(matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof));
    !opened.is_empty()
}

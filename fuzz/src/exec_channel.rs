//! The agent's frames. The parser is private to its crate, so its file is included here.

#[expect(dead_code, reason = "the library uses the rest")]
#[path = "../../src/guest/agent.rs"]
mod agent;

use std::sync::Arc;
use std::time::Instant;

use tandem_devices::bus::Device;
use tandem_devices::serial::SerialPort;
use tandem_devices::stream::Stream;
use tandem_machine::AgentPorts;
use tandem_os::EventFlag;

use crate::input::Input;
use agent::{Agent, AgentError};

const CLOCK_IS_SET: [u8; 12] = [10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// A command is over only at a status that bears its secret ID, and a broken channel stays broken.
pub fn exec_channel(bytes: &[u8]) -> bool {
    let (input, readable) = (&mut Input(bytes), Arc::new(EventFlag::new().unwrap()));
    let streams = [(); 2].map(|()| Stream::new(false, Some(readable.clone())));
    let port = SerialPort::new(Arc::new(|_| {}), streams[1].clone(), false);
    let mut agent = Agent::new(AgentPorts { streams, readable }, |_| {});
    let say = |bytes: &[u8]| bytes.iter().for_each(|&byte| port.write(0, &[byte]).unwrap());
    let register = |offset| {
        let mut value = [0];
        port.read(offset, &mut value).map(|()| value[0]).unwrap()
    };

    // An agent that watches the kernel answers the host's first request, which sets its clock.
    let (features, answer) = input.pick(&[(&b""[..], &[][..]), (b"watching\n", &CLOCK_IS_SET)]);
    let mut hello = [features, b"TANDEM-AGENT-1\n", &[0; 12], answer].concat();
    input.spoil(&mut hello, 1);
    say(&hello);
    let result =
        agent.run(b"true", Some(Instant::now()), None, &mut std::io::sink(), &mut std::io::sink());
    assert!(result.is_err(), "a verdict before any status");
    let heard = Vec::from_iter(std::iter::from_fn(|| (register(5) & 1 != 0).then(|| register(0))));
    // The host has given the command up, so its last frame is a KILL with that ID.
    let request = heard.last_chunk::<12>().filter(|frame| frame[0] == 2);
    let Some(id) = request.map(|it| &it[4..8]) else { return false };

    let (mut said, mut is_broken) = (Vec::new(), false);
    while input.has_more() {
        let (kind, payload) = if input.one_in(4) {
            (5, input.array::<4>().into())
        } else {
            (input.pick(&[3, 4, 6, 7, 8, 12]), input.bytes(20))
        };
        let length = u32::try_from(payload.len()).unwrap().to_le_bytes();
        let mut frame = [
            &[kind, 0, 0, 0][..],
            if (6..=8).contains(&kind) { &[0; 4] } else { id },
            &length,
            &payload,
        ]
        .concat();
        if input.one_in(4) {
            input.spoil(&mut frame, 2);
        }
        say(&frame);
        said.extend(frame);
        match agent.ready(Some(Instant::now())) {
            Ok(()) => {
                let status = [&[5, 0, 0, 0], id, &[4, 0, 0, 0]].concat();
                assert!(!is_broken && said.windows(12).any(|it| it == status));
                return true;
            }
            Err(AgentError::Broken(_)) => is_broken = true,
            Err(_) => assert!(!is_broken),
        }
    }
    false
}

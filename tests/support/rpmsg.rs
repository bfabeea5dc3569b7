//! The two roles that a test plays towards tests/guest/firmware.c and its like.

use std::time::Duration;

use tandem::{ErrorKind, RpmsgPeer};

use super::{PATIENCE, prepared, while_repeating};

/// tests/guest/firmware.c, as build.rs compiles it.
pub const FIRMWARE: &str = concat!(env!("OUT_DIR"), "/firmware.elf");
pub const ECHO: u32 = 0x400;
const OURS: u32 = 0x500;

/// A file that `scripts/test-guests` has built from the templates, such as `rust.elf`.
pub fn built_firmware(name: &str) -> String {
    format!("{}/{name}", prepared("FIRMWARE"))
}

/// Sends one message to the firmware, and expects it back.
pub fn ask(host: &RpmsgPeer, data: &[u8]) {
    tell(host, data);
    assert_eq!(host.receive(OURS, PATIENCE).unwrap().data, data);
}

pub fn tell(host: &RpmsgPeer, data: &[u8]) {
    let echo = host.wait_for_service("rpmsg-raw", PATIENCE).unwrap();
    host.send(OURS, echo, data, PATIENCE).unwrap();
}

/// Has `count` messages of random sizes sent back. It receives only when it can send no more, so
/// the buffers of both rings run out.
pub fn exchange(host: &RpmsgPeer, count: u32) {
    let message = |number: u32| {
        let mut random = fastrand::Rng::with_seed(number.into());
        let mut data = vec![0; random.usize(5..=496)];
        random.fill(&mut data);
        data
    };
    let echo = host.wait_for_service("rpmsg-raw", PATIENCE).unwrap();
    let (mut sent, mut received) = (0, 0);
    while received < count {
        // The peer keeps 1,024 messages, and each ring at least 16.
        let timeout = |ahead| if ahead < 1024 + 32 { PATIENCE } else { Duration::ZERO };
        while sent < count {
            match host.send(OURS, echo, &message(sent), timeout(sent - received)) {
                Err(error)
                    if error.kind() == ErrorKind::TimedOut && sent - received >= 1024 + 32 =>
                {
                    break;
                }
                result => sent += result.map(|()| 1).unwrap(),
            }
        }
        for number in received..sent {
            let answer = host.receive(OURS, PATIENCE).unwrap();
            assert!(answer.source == echo && answer.data == message(number), "answer {number}");
        }
        received = sent;
    }
}

/// Sends each message back while `work` runs.
pub fn while_echoing<T>(remote: &RpmsgPeer, work: impl FnOnce() -> T) -> T {
    remote.announce("rpmsg-raw", ECHO).unwrap();
    let echo = || {
        if let Ok(message) = remote.receive(ECHO, Duration::from_millis(50)) {
            remote.send(ECHO, message.source, &message.data, PATIENCE).unwrap();
        }
    };
    while_repeating(echo, work)
}

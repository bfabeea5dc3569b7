//! Two threads at full speed, with pauses that land around the switch from polling to sleeping.

use std::time::{Duration, Instant};

use fastrand::Rng;
use tandem_queue::Policy;

use crate::ends::{Bells, Language, Memory};

const IDLE: Duration = Duration::from_micros(20);

fn perhaps_pause(random: &mut Rng) {
    if random.u16(..400) == 0 {
        let until = Instant::now() + IDLE.mul_f64(2.0 * random.f64());
        while Instant::now() < until {}
    }
}

fn length(number: u64) -> usize {
    8 + (number % 57) as usize
}

fn stream(from: Language, to: Language, count: u64) {
    let (memory, bells) = (Memory::new(16 << 10), Bells::pair());
    let [mut sender, mut receiver] = [(from, 0), (to, 1)].map(|(language, side)| {
        let mut end = language.open(&memory, side, &bells[side]).unwrap();
        end.set_policy(Policy::Adaptive { poll_start_rate: 1000, poll_stop_idle: IDLE });
        end
    });
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut random = Rng::with_seed(1);
            for number in 0..count {
                let message = [number.to_le_bytes(); 8];
                sender.send(&message.as_flattened()[..length(number)], Duration::MAX).unwrap();
                perhaps_pause(&mut random);
            }
            sender.drain(Duration::MAX).unwrap();
        });
        let (mut random, mut buffer) = (Rng::with_seed(2), [0; 64]);
        for number in 0..count {
            let (found, expected) = (receiver.receive(&mut buffer, Duration::MAX), length(number));
            assert_eq!(found, Ok(expected));
            assert_eq!(buffer[..expected], [number.to_le_bytes(); 8].as_flattened()[..expected]);
            perhaps_pause(&mut random);
        }
        assert_eq!(receiver.receive(&mut buffer, Duration::MAX), Err(crate::ends::PEER_GONE));
    });
    for sleeps in bells.map(|it| it.own.0.lock().unwrap().sleeps) {
        assert!(sleeps > 100, "the switch was hardly tried: {sleeps} sleeps");
    }
}

#[test]
fn ten_million_messages_from_rust_to_c_arrive_once_each_in_order() {
    stream(Language::Rust, Language::C, 10_000_000);
}

#[test]
fn ten_million_messages_from_c_to_rust_arrive_once_each_in_order() {
    stream(Language::C, Language::Rust, 10_000_000);
}

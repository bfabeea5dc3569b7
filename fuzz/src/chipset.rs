//! The PC's interrupt controllers and timers, fw_cfg and the test device.

use std::sync::Arc;

use tandem_devices::bus::Bus;
use tandem_devices::fake::{FakeHost, FakeLoop};
use tandem_devices::host::Space;
use tandem_devices::lifecycle::{Lifecycle, Snapshot};
use tandem_devices::pc::{Chipset, FwCfg, HPET, IOAPIC, TestDevice};

use crate::input::Input;

/// The first port of each chip, and how many it has.
const PORTS: [(u64, usize); 10] = [
    (0x20, 2),
    (0xa0, 2),
    (0x4d0, 2),
    (0x40, 4),
    (0x61, 1),
    (0x70, 2),
    (0x600, 12),
    (0x510, 2),
    (0xe0, 12),
    (0x2000, 24),
];
const MILLISECOND: u64 = 1_000_000;

/// Nothing panics, no setting of the timers keeps the host busy, and a saved state comes back whole.
pub fn chipset(bytes: &[u8]) -> bool {
    let (input, (host, events, bus)) =
        (&mut Input(bytes), <(Arc<FakeHost>, FakeLoop, Bus)>::default());
    let chipset = Chipset::new(host.clone(), &events, &bus, [1 << 20, 0], 1).unwrap();
    TestDevice::new(&bus, chipset.clone());
    bus.insert_fixed(Space::Ports, 0x510..0x512, 0x510, Arc::new(FwCfg::new(1, 1 << 20, &[])));
    let mut has_interrupted = false;
    while input.has_more() {
        let (mut data, (port, count)) = (input.access(), input.pick(&PORTS));
        let (space, address) = match input.below(4) {
            0 => (Space::Memory, u64::from(IOAPIC) + input.pick(&[0, 0x10, 0x10, 0x40, 0x13])),
            1 => {
                let register =
                    input.pick(&[0x10, 0x20, 0xf0, 0x100, 0x108, 0x110, 0x140, 0x148, 0x3f8]);
                (Space::Memory, u64::from(HPET) + register + input.pick(&[0, 0, 4, 7]))
            }
            _ => (Space::Ports, port + input.below(count) as u64),
        };
        match input.below(12) {
            0 | 1 => bus.read(space, address, &mut data).unwrap(),
            2 => assert!(events.pass_time(MILLISECOND) <= 11),
            3 => events.skip_time(u64::from(input.word()) << input.below(20)),
            4 => chipset.end_of_interrupt(input.byte()),
            5 => has_interrupted |= chipset.acknowledge().is_some(),
            _ => bus.write(space, address, &data).unwrap(),
        }
        has_interrupted |= !host.take_interrupts().is_empty();
    }
    chipset.quiesce().unwrap();
    let saved = chipset.save();
    chipset.reset().unwrap();
    chipset.restore(&saved).unwrap();
    assert_eq!(chipset.save(), saved);
    has_interrupted
}

//! Connects the chips to the bus, the host's clock and the CPUs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use time::UtcDateTime;

use super::chips::{Chip, Chips, MAP};
use super::ioapic::PINS;
use super::rtc::Rtc;
use crate::bus::{Bus, Device};
use crate::host::{EventLoop, Host, Line, Msi, Result, Route, Timer};
use crate::lifecycle::{Lifecycle, Snapshot};

/// The least time between two wake-ups, in nanoseconds. A guest that asks for more ticks gets them
/// merged, and cannot keep the event loop busy.
const SHORTEST_SLEEP: u64 = 100_000;

struct State {
    chips: Chips,
    /// The timer's time at the chips' power-on. `None` while their clock stands still.
    power_on: Option<u64>,
    /// The timer's time at which it is set to fire, and at which it fired last.
    alarm: Option<u64>,
    last_alarm: u64,
    /// The message that KVM knows for each pin. It reports the EOI only of those.
    routes: [Option<Msi>; PINS as usize],
}

/// A PC's interrupt controllers and timers, apart from the local APICs, which KVM has.
pub struct Chipset {
    host: Arc<dyn Host>,
    timer: Box<dyn Timer>,
    /// The PIC's output, for the boot CPU to look at without a lock.
    pic_has_interrupt: AtomicBool,
    state: Mutex<State>,
    at_power_on: Chips,
}

impl Chipset {
    /// Puts the chips on `bus`. `ram` is the size of RAM below and above 4 GiB.
    pub fn new(
        host: Arc<dyn Host>,
        event_loop: &dyn EventLoop,
        bus: &Bus,
        ram: [u64; 2],
        cpus: u8,
    ) -> Result<Arc<Self>> {
        let timer = event_loop.new_timer()?;
        let chips = Chips::new(Rtc::new(UtcDateTime::now(), ram[0], ram[1], cpus));
        let state = Mutex::new(State {
            chips: chips.clone(),
            power_on: Some(timer.now()),
            alarm: None,
            last_alarm: 0,
            routes: [None; _],
        });
        let chipset = Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            timer.watch(Box::new(move || this.upgrade().map_or(Ok(()), |it| it.on_alarm())));
            Self { host, timer, pic_has_interrupt: false.into(), state, at_power_on: chips }
        });
        for (space, range, chip) in MAP {
            bus.insert_fixed(space, range, 0, Arc::new(Registers(chipset.clone(), chip)));
        }
        Ok(chipset)
    }

    /// A device's wire to line `number`. Devices that share a line differ in `driver`, which is
    /// below 32.
    pub fn line(self: &Arc<Self>, number: u8, driver: u8) -> Line {
        let this = self.clone();
        Arc::new(move |is_high| {
            let chips = &mut this.state.lock().chips;
            chips.drive(number, driver, is_high);
            this.interrupt_cpus(chips);
        })
    }

    /// Whether the PIC asks the boot CPU to take an interrupt.
    pub fn pic_has_interrupt(&self) -> bool {
        self.pic_has_interrupt.load(SeqCst)
    }

    /// The boot CPU takes the PIC's interrupt, if it still has one, and gets its vector.
    pub fn acknowledge(&self) -> Option<u8> {
        let state = &mut *self.state.lock();
        self.catch_up(state);
        let vector = state.chips.acknowledge();
        self.interrupt_cpus(&mut state.chips);
        vector
    }

    /// A local APIC has ended a level-triggered interrupt.
    pub fn end_of_interrupt(&self, vector: u8) {
        let chips = &mut self.state.lock().chips;
        chips.ioapic.end_of_interrupt(vector, &mut chips.messages);
        self.interrupt_cpus(chips);
    }

    fn on_alarm(&self) -> Result {
        let state = &mut *self.state.lock();
        state.last_alarm = self.timer.now();
        self.catch_up(state);
        self.interrupt_cpus(&mut state.chips);
        // Setting the timer is what clears its expiry, so do it even if the time is the same.
        state.alarm = state.next_alarm();
        self.timer.set(state.alarm)
    }

    /// Runs `change` on the chips as they are by now, and does all that follows from it.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        let state = &mut *self.state.lock();
        self.catch_up(state);
        let result = change(state);
        for (pin, known) in (0..).zip(&mut state.routes) {
            let message = state.chips.ioapic.level_message(pin);
            if let Some(msi) = message.filter(|_| message != *known) {
                self.host.set_route(Route(pin.into()), msi)?;
                *known = message;
            }
        }
        self.interrupt_cpus(&mut state.chips);
        let alarm = state.next_alarm();
        if std::mem::replace(&mut state.alarm, alarm) != alarm {
            self.timer.set(alarm)?;
        }
        Ok(result)
    }

    fn catch_up(&self, state: &mut State) {
        if let Some(power_on) = state.power_on {
            state.chips.advance(self.timer.now().wrapping_sub(power_on));
        }
    }

    fn interrupt_cpus(&self, chips: &mut Chips) {
        chips.messages.drain(..).for_each(|msi| self.host.send(msi));
        let has_interrupt = chips.pic_has_interrupt();
        if !self.pic_has_interrupt.swap(has_interrupt, SeqCst) && has_interrupt {
            self.host.wake_boot_cpu();
        }
    }

    /// Lets the clock go on from where the chips are.
    fn start_clock(&self, state: &mut State) {
        state.power_on = Some(self.timer.now().wrapping_sub(state.chips.now));
    }
}

impl State {
    fn next_alarm(&self) -> Option<u64> {
        let now = self.power_on?.wrapping_add(self.chips.now);
        let due = now.checked_add(self.chips.due()?.saturating_sub(self.chips.now))?;
        Some(due.max(self.last_alarm + SHORTEST_SLEEP))
    }
}

/// One chip on the bus. Its offsets are whole addresses.
struct Registers(Arc<Chipset>, Chip);

impl Device for Registers {
    fn read(&self, address: u64, data: &mut [u8]) -> Result {
        self.0.change(|state| state.chips.read(self.1, address, data))
    }

    fn write(&self, address: u64, data: &[u8]) -> Result {
        let ending = self.0.change(|state| state.chips.write(self.1, address, data))?;
        ending.into_iter().for_each(|why| self.0.host.shut_down(why));
        Ok(())
    }
}

impl Lifecycle for Chipset {
    fn reset(&self) -> Result {
        self.restore(&self.at_power_on)
    }

    fn quiesce(&self) -> Result {
        self.change(|state| state.power_on = None)
    }

    fn resume(&self) -> Result {
        self.change(|state| self.start_clock(state))
    }
}

impl Snapshot for Chipset {
    type State = Chips;

    fn save(&self) -> Chips {
        self.state.lock().chips.clone()
    }

    fn restore(&self, saved: &Chips) -> Result {
        self.change(|state| {
            state.chips.clone_from(saved);
            if state.power_on.is_some() {
                self.start_clock(state);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::{FakeHost, FakeLoop};
    use crate::host::Space;
    use crate::pc::IOAPIC;

    const MILLISECOND: u64 = 1_000_000;

    struct Rig {
        host: Arc<FakeHost>,
        events: FakeLoop,
        bus: Bus,
        chipset: Arc<Chipset>,
    }

    impl Rig {
        fn new() -> Self {
            let (host, events, bus) = <(Arc<FakeHost>, FakeLoop, Bus)>::default();
            let chipset = Chipset::new(host.clone(), &events, &bus, [1 << 20, 0], 1).unwrap();
            Self { host, events, bus, chipset }
        }

        fn out(&self, port: u64, bytes: &[u8]) {
            bytes.iter().for_each(|&byte| self.bus.write(Space::Ports, port, &[byte]).unwrap());
        }

        fn redirect(&self, pin: u32, entry: u32) {
            for (offset, value) in [(0, 0x10 + 2 * pin), (0x10, entry)] {
                self.bus
                    .write(Space::Memory, (IOAPIC + offset).into(), &value.to_le_bytes())
                    .unwrap();
            }
        }

        fn vectors(&self) -> Vec<u32> {
            self.host.take_interrupts().iter().map(|msi| msi.data & 0xff).collect()
        }
    }

    #[test]
    fn the_firmwares_tick_wakes_nobody_until_the_guest_listens() {
        let rig = Rig::new();
        assert_eq!(rig.events.pass_time(1000 * MILLISECOND), 0);
        rig.out(0x21, &[0xff]);
        assert_eq!(rig.events.pass_time(1000 * MILLISECOND), 0);
        rig.redirect(2, 0x30);
        assert_eq!(rig.events.pass_time(1000 * MILLISECOND), 18);
        assert_eq!((rig.vectors(), rig.chipset.acknowledge()), (vec![0x30; 18], None));
        rig.out(0x21, &[0xfe]);
        assert_eq!(rig.chipset.acknowledge(), Some(8));
    }

    #[test]
    fn the_fastest_timer_cannot_keep_the_host_busy_and_a_quiesced_one_stands_still() {
        let rig = Rig::new();
        rig.redirect(2, 0x30);
        rig.out(0x40, &[1, 0]);
        assert_eq!(rig.events.pass_time(MILLISECOND), MILLISECOND / SHORTEST_SLEEP);
        rig.chipset.quiesce().unwrap();
        let saved = rig.chipset.save();
        assert_eq!(rig.events.pass_time(MILLISECOND), 0);
        rig.chipset.resume().unwrap();
        assert_eq!(rig.chipset.save(), saved);
        assert_ne!(rig.events.pass_time(MILLISECOND), 0);
    }

    #[test]
    fn a_guest_whose_ticks_take_longer_than_their_period_gets_time_between_them() {
        let rig = Rig::new();
        rig.out(0x21, &[0xfe]);
        // A tick each millisecond.
        rig.out(0x43, &[0x34]);
        rig.out(0x40, &1193u16.to_le_bytes());
        rig.events.pass_time(2 * MILLISECOND);
        for (handler, respite) in [(MILLISECOND / 10, 0), (5 * MILLISECOND, 5 * MILLISECOND)] {
            assert_eq!(rig.chipset.acknowledge(), Some(8));
            rig.events.pass_time(handler);
            rig.out(0x20, &[0x20]);
            rig.events.pass_time(respite.saturating_sub(1));
            assert!(respite == 0 || !rig.chipset.pic_has_interrupt());
            rig.events.pass_time(MILLISECOND);
            assert!(rig.chipset.pic_has_interrupt());
        }
    }

    #[test]
    fn a_shared_level_repeats_after_each_eoi_until_its_last_driver_lets_go() {
        let rig = Rig::new();
        let lines = [1, 2].map(|driver| rig.chipset.line(11, driver));
        lines.iter().for_each(|line| line(true));
        rig.redirect(11, 0x8041);
        assert_eq!(rig.host.0.lock().routes[&Route(11)].data, 0xc041);
        for line in &lines {
            assert_eq!(rig.vectors(), [0x41]);
            line(false);
            rig.chipset.end_of_interrupt(0x41);
        }
        assert!(rig.vectors().is_empty());
    }
}

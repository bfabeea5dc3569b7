//! The chips as plain data: their addresses, and the lines between them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tandem_spec::Outcome;

use super::hpet::{Hpet, Output};
use super::ioapic::{Ioapic, PINS};
use super::pic::Pic;
use super::pit::Pit;
use super::pm::{self, Pm};
use super::rtc::Rtc;
use crate::bus::value_of;
use crate::host::{Msi, Space};

/// The IOAPIC's address.
pub const IOAPIC: u32 = 0xfec0_0000;
/// The HPET's address.
pub const HPET: u32 = 0xfed0_0000;
/// The size of the HPET's registers.
pub const HPET_SIZE: u32 = 0x400;
/// The PIT has line 0, which a PC wires to this pin of the IOAPIC.
pub const TIMER_PIN: u8 = 2;

const TIMER_LINE: u8 = 0;
const RTC_LINE: u8 = 8;

/// A tick through the PIC takes several exits. On a slow host they can fill the time until the next
/// tick, and the guest would never run anything else. So if the guest's handling of a tick takes a time
/// in this range of nanoseconds, the next tick is held back for the same time.
const SLOW_TICKS: Range<u64> = 500_000..50_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Chip {
    Pic,
    Pit,
    Rtc,
    Pm,
    Ioapic,
    Hpet,
}

/// Where each chip answers.
pub(super) const MAP: [(Space, Range<u64>, Chip); 9] = [
    (Space::Ports, 0x20..0x22, Chip::Pic),
    (Space::Ports, 0xa0..0xa2, Chip::Pic),
    (Space::Ports, 0x4d0..0x4d2, Chip::Pic),
    (Space::Ports, 0x40..0x44, Chip::Pit),
    (Space::Ports, 0x61..0x62, Chip::Pit),
    (Space::Ports, 0x70..0x72, Chip::Rtc),
    (Space::Ports, pm::EVENT_PORT as u64..pm::TIMER_PORT as u64 + 4, Chip::Pm),
    (Space::Memory, IOAPIC as u64..IOAPIC as u64 + 0x100, Chip::Ioapic),
    (Space::Memory, HPET as u64..(HPET + HPET_SIZE) as u64, Chip::Hpet),
];

/// The state of the interrupt controllers and the timers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chips {
    /// The nanoseconds since power-on, up to which the timers have run.
    pub(super) now: u64,
    /// The messages that wait to be sent to the CPUs.
    pub(super) messages: Vec<Msi>,
    pub(super) ioapic: Ioapic,
    pic: Pic,
    pit: Pit,
    rtc: Rtc,
    hpet: Hpet,
    pm: Pm,
    /// For each line, one bit for each device that holds it high.
    drivers: [u32; PINS as usize],
    /// One bit for each line that is high.
    high_lines: u32,
    /// Firmware leaves the timer ticking into the PIC. A guest that has touched neither does not
    /// know of them, and would crash at the first tick, so the PIC stays silent until then.
    knows_legacy_chips: bool,
    /// When the CPU took the tick whose handler is still at work.
    tick_taken: Option<u64>,
    /// The PIC passes no tick on before this time.
    respite_ends: u64,
}

impl Chips {
    pub(super) fn new(rtc: Rtc) -> Self {
        Self {
            now: 0,
            messages: Vec::new(),
            ioapic: Ioapic::new(),
            pic: Pic::new(),
            pit: Pit::new(),
            rtc,
            hpet: Hpet::new(),
            pm: Pm::default(),
            drivers: [0; _],
            high_lines: 0,
            knows_legacy_chips: false,
            tick_taken: None,
            respite_ends: 0,
        }
    }

    /// Runs the timers up to `now`. A timer that was due several times interrupts once.
    pub(super) fn advance(&mut self, now: u64) {
        let from = self.now;
        self.now = now.max(from);
        if self.pit_due(from).is_some_and(|due| due <= self.now) {
            self.pulse(TIMER_LINE);
        }
        self.rtc.advance(from, self.now);
        let mut outputs = Vec::new();
        self.hpet.advance(self.now, |output| outputs.push(output));
        for output in outputs {
            match output {
                Output::Edge(line) => self.pulse(line),
                Output::Message(msi) => self.messages.push(msi),
                Output::Level(_) => {}
            }
        }
        self.update_lines();
    }

    /// The next time at which a timer would interrupt a CPU.
    pub(super) fn due(&self) -> Option<u64> {
        let rtc = self.rtc.due(self.now).filter(|_| !self.hpet.replaces_legacy());
        let legacy = [(self.pit_due(self.now), TIMER_LINE), (rtc, RTC_LINE)];
        let legacy = legacy.map(|(due, line)| due.filter(|_| self.is_heard(line)));
        let hpet = self.hpet.due().filter_map(|(due, output)| match output {
            Output::Edge(line) | Output::Level(line) => self.is_heard(line).then_some(due),
            Output::Message(_) => Some(due),
        });
        let respite = Some(self.respite_ends).filter(|&at| at > self.now);
        hpet.chain(legacy.into_iter().flatten()).chain(respite).min()
    }

    /// `driver` is below 32, and tells apart the devices that share a line.
    pub(super) fn drive(&mut self, line: u8, driver: u8, is_high: bool) {
        if let Some(drivers) = self.drivers.get_mut(usize::from(line)) {
            *drivers = *drivers & !(1 << driver) | u32::from(is_high) << driver;
            self.update_lines();
        }
    }

    pub(super) fn pic_has_interrupt(&self) -> bool {
        let may_pass = |line| line != TIMER_LINE || self.now >= self.respite_ends;
        self.knows_legacy_chips && self.pic.pending().is_some_and(may_pass)
    }

    pub(super) fn acknowledge(&mut self) -> Option<u8> {
        let line = self.pic.pending().filter(|_| self.pic_has_interrupt())?;
        if line == TIMER_LINE {
            self.tick_taken = Some(self.now);
        }
        Some(self.pic.acknowledge())
    }

    pub(super) fn read(&mut self, chip: Chip, address: u64, data: &mut [u8]) {
        let (now, within) =
            (self.now, |register: u64, width: u64| register >> (address % width * 8));
        let value = match chip {
            Chip::Pic => self.pic.read(address).into(),
            Chip::Pit => self.pit.read(address, now).into(),
            Chip::Rtc if address == 0x71 => self.rtc.read(now).into(),
            Chip::Rtc => return,
            Chip::Pm => return self.pm.read(port(address), data, now),
            Chip::Ioapic => within(self.ioapic.read(address & 0xfc).into(), 4),
            Chip::Hpet => within(self.hpet.read(address & 0x3f8, now), 8),
        };
        data.iter_mut().zip(u64::to_le_bytes(value)).for_each(|(out, byte)| *out = byte);
        self.update_lines();
    }

    /// Returns how the boot ends, if the write ends it.
    pub(super) fn write(&mut self, chip: Chip, address: u64, data: &[u8]) -> Option<Outcome> {
        let (now, &first, value) = (self.now, data.first()?, value_of(data));
        self.knows_legacy_chips |= matches!(chip, Chip::Pic | Chip::Pit);
        match chip {
            Chip::Pic => {
                self.pic.write(address, first);
                let taken = self.tick_taken.take_if(|_| !self.pic.is_busy_with(TIMER_LINE));
                let time = taken.map(|at| now - at).filter(|time| SLOW_TICKS.contains(time));
                self.respite_ends = time.map_or(self.respite_ends, |time| now.saturating_add(time));
            }
            Chip::Pit => self.pit.write(address, first, now),
            Chip::Rtc if address == 0x71 => self.rtc.write(first, now),
            Chip::Rtc => {
                self.rtc.select(first);
                data.iter().skip(1).take(1).for_each(|&byte| self.rtc.write(byte, now));
            }
            Chip::Pm => return self.pm.write(port(address), data),
            Chip::Ioapic => {
                self.ioapic.write(address & 0xff, (value & 0xffff_ffff) as u32, &mut self.messages)
            }
            Chip::Hpet => {
                let (shift, mask) = (address % 8 * 8, value_of(&[0xff; 8][..data.len().min(8)]));
                self.hpet.write(address & 0x3f8, value << shift, mask << shift, now);
            }
        }
        self.update_lines();
        None
    }

    fn pit_due(&self, after: u64) -> Option<u64> {
        self.pit.due(after).filter(|_| !self.hpet.replaces_legacy())
    }

    fn is_heard(&self, line: u8) -> bool {
        let by_pic = self.knows_legacy_chips && self.pic.is_unmasked(line);
        by_pic || line < PINS && self.ioapic.is_unmasked(pin_of(line))
    }

    fn pulse(&mut self, line: u8) {
        if line < PINS && self.high_lines >> line & 1 == 0 {
            self.set_line(line, true);
            self.set_line(line, false);
        }
    }

    /// Passes each line that has changed on to the interrupt controllers.
    fn update_lines(&mut self) {
        let rtc = self.rtc.has_interrupt() && !self.hpet.replaces_legacy();
        let timers = self.hpet.high_lines() | u32::from(rtc) << RTC_LINE;
        for line in 0..PINS {
            let is_high = self.drivers[usize::from(line)] != 0 || timers >> line & 1 != 0;
            if is_high != (self.high_lines >> line & 1 != 0) {
                self.set_line(line, is_high);
            }
        }
    }

    fn set_line(&mut self, line: u8, is_high: bool) {
        self.high_lines = self.high_lines & !(1 << line) | u32::from(is_high) << line;
        self.pic.set_line(line, is_high);
        self.ioapic.set_pin(pin_of(line), is_high, &mut self.messages);
    }
}

fn pin_of(line: u8) -> u8 {
    if line == TIMER_LINE { TIMER_PIN } else { line }
}

fn port(address: u64) -> u16 {
    (address & 0xffff) as u16
}

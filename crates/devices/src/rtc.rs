//! The PC's CMOS clock: the host's time in UTC, and 114 bytes of memory. It gives no interrupts
//! and cannot be set.

use parking_lot::Mutex;
use time::UtcDateTime;

use crate::bus::Device;
use crate::host::Result;
use crate::lifecycle::{Lifecycle, Snapshot};

const STATUS_A: usize = 0x0a;
const STATUS_B: usize = 0x0b;
const STATUS_C: usize = 0x0c;
const STATUS_D: usize = 0x0d;
const CENTURY: usize = 0x32;

const UPDATE_IN_PROGRESS: u8 = 0x80;
const HOURS_24: u8 = 0x02;
const BINARY: u8 = 0x04;
const AFTERNOON: u8 = 0x80;
const BATTERY_IS_GOOD: u8 = 0x80;

/// The selected register, and the CMOS memory.
#[derive(Clone, Debug, PartialEq)]
pub struct RtcState {
    index: usize,
    bytes: [u8; 128],
}

/// The real-time clock. It has two I/O ports: the register index, and then the data.
pub struct Rtc {
    state: Mutex<RtcState>,
    at_power_on: RtcState,
}

impl Rtc {
    /// Stores the sizes of RAM below and above 4 GiB in CMOS memory, where a BIOS would put them.
    pub fn new(low_ram: u64, high_ram: u64) -> Self {
        let mut bytes = [0; 128];
        (bytes[STATUS_A], bytes[STATUS_B]) = (0x26, HOURS_24);
        let kib_above_1m = low_ram.saturating_sub(1 << 20) >> 10;
        let blocks_above_16m = low_ram.saturating_sub(16 << 20) >> 16;
        for (at, width, value) in [
            (0x15, 2, 640),
            (0x17, 2, kib_above_1m),
            (0x30, 2, kib_above_1m),
            (0x34, 2, blocks_above_16m),
            (0x5b, 3, high_ram >> 16),
        ] {
            let capped: u64 = value.min((1 << (8 * width)) - 1);
            bytes[at..at + width].copy_from_slice(&capped.to_le_bytes()[..width]);
        }
        let at_power_on = RtcState { index: 0, bytes };
        Self { state: Mutex::new(at_power_on.clone()), at_power_on }
    }
}

impl RtcState {
    fn selected(&self, now: UtcDateTime) -> u8 {
        let format = self.bytes[STATUS_B];
        let number = |value: u8| {
            if format & BINARY == 0 { ((value / 10) << 4) | (value % 10) } else { value }
        };
        let of_year = |part: i32| number(u8::try_from(part).unwrap_or(0));
        match self.index {
            0 => number(now.second()),
            2 => number(now.minute()),
            4 if format & HOURS_24 != 0 => number(now.hour()),
            4 => number((now.hour() + 11) % 12 + 1) | if now.hour() >= 12 { AFTERNOON } else { 0 },
            6 => number(now.weekday().number_from_sunday()),
            7 => number(now.day()),
            8 => number(now.month().into()),
            9 => of_year(now.year() % 100),
            CENTURY => of_year(now.year() / 100),
            // Guests read the time while this bit is clear, and rely on it not changing meanwhile.
            STATUS_A if now.millisecond() >= 998 => self.bytes[STATUS_A] | UPDATE_IN_PROGRESS,
            STATUS_A => self.bytes[STATUS_A] & !UPDATE_IN_PROGRESS,
            STATUS_C => 0,
            STATUS_D => BATTERY_IS_GOOD,
            index => self.bytes[index],
        }
    }
}

impl Lifecycle for Rtc {
    fn reset(&self) -> Result {
        self.restore(&self.at_power_on)
    }
}

impl Snapshot for Rtc {
    type State = RtcState;

    fn save(&self) -> RtcState {
        self.state.lock().clone()
    }

    fn restore(&self, saved: &RtcState) -> Result {
        self.state.lock().clone_from(saved);
        Ok(())
    }
}

impl Device for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) -> Result {
        if let (1, [byte]) = (offset, data) {
            *byte = self.state.lock().selected(UtcDateTime::now());
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result {
        let RtcState { index, bytes } = &mut *self.state.lock();
        for (port, &byte) in (offset..2).zip(data) {
            // The index's top bit masks NMIs on a PC.
            if port == 0 { *index = usize::from(byte & 0x7f) } else { bytes[*index] = byte }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_comes_in_the_format_that_the_guest_chose() {
        // Sunday 2024-03-17, 12:05:59.
        let (rtc, noon) =
            (Rtc::new(0, 0), UtcDateTime::from_unix_timestamp(1_710_677_159).unwrap());
        let read = |index| (rtc.write(0, &[index]).unwrap(), rtc.state.lock().selected(noon)).1;
        assert_eq!(
            [0x32, 9, 8, 7, 6, 4, 2, 0x80].map(read),
            [0x20, 0x24, 0x03, 0x17, 1, 0x12, 0x05, 0x59]
        );
        rtc.write(0, &[0x0b, BINARY]).unwrap();
        assert_eq!([7, 4, 0].map(read), [17, 12 | AFTERNOON, 59]);
    }
}

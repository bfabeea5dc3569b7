//! The PCI host bridge: the configuration spaces, and the mapping of BARs.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tandem_spec::Size;
use vm_allocator::{AddressAllocator, AllocPolicy};

use super::config::{self, ConfigSpace};
use super::{Bar, BarKind, Description, Function};
use crate::bus::{Bus, Device};
use crate::host::{Line, Result, Space};
use crate::lifecycle::{Lifecycle, Snapshot};

const SLOTS: usize = 32;
const PAGE: u64 = 4096;
/// Firmware puts a 64-bit BAR up to this size below 4 GiB, where 32-bit guests reach it.
const LARGEST_LOW_BAR: u64 = 256 << 20;

/// The address ranges that firmware assigns to BARs, and offers to the guest.
#[derive(Clone, Debug)]
pub struct Windows {
    /// For I/O BARs.
    pub ports: Range<u64>,
    /// For all memory BARs.
    pub memory32: Range<u64>,
    /// For 64-bit BARs.
    pub memory64: Range<u64>,
    /// A guest that reads no ACPI may put a BAR anywhere from here up to the end of `memory32`.
    pub end_of_low_ram: u64,
}

impl Windows {
    fn contains(&self, space: Space, range: &Range<u64>) -> bool {
        let within = |window: &Range<u64>| window.start <= range.start && range.end <= window.end;
        match space {
            Space::Ports => within(&self.ports),
            Space::Memory => {
                within(&(self.end_of_low_ram..self.memory32.end)) || within(&self.memory64)
            }
        }
    }
}

/// The devices do not fit on the bus.
#[derive(Debug, thiserror::Error)]
pub enum NoRoom {
    /// Too many functions.
    #[error("the PCI bus has room for {} devices", SLOTS - 1)]
    Slots,
    /// Too large a BAR.
    #[error("no room for {} of device memory in this CPU's address space", Size(*.0))]
    Addresses(u64),
}

struct Slot {
    config: ConfigSpace,
    /// `None` for the host bridge in slot 0.
    function: Option<Arc<dyn Function>>,
}

/// A BAR and the range where it is mapped. It stays unmapped if the guest's address is unusable.
struct Decoder {
    slot: usize,
    function: Arc<dyn Function>,
    bar: Bar,
    placed: Option<Range<u64>>,
}

struct State {
    /// The address register of the configuration ports.
    address: u32,
    slots: Vec<Slot>,
    decoders: Vec<Decoder>,
}

/// Bus 0.
pub struct Root {
    bus: Weak<Bus>,
    windows: Windows,
    slots_with_pin: Vec<u8>,
    state: Mutex<State>,
    at_power_on: OnceLock<RootState>,
}

/// The configuration spaces, and where each BAR is mapped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RootState {
    address: u32,
    configs: Vec<ConfigSpace>,
    /// Of two overlapping BARs, the one that came first is mapped. The registers do not show which
    /// that was, so it is saved too.
    placed: Vec<Option<Range<u64>>>,
}

impl Root {
    /// Assigns slots, from 1 on, and BAR addresses to `functions`. Call [`Self::map_bars`] next.
    /// `line_for` gives a slot its wire to [`INTERRUPT_LINE`](super::INTERRUPT_LINE).
    pub fn new(
        bus: &Arc<Bus>,
        windows: Windows,
        functions: Vec<Arc<dyn Function>>,
        line_for: impl Fn(u8) -> Line,
    ) -> std::result::Result<Self, NoRoom> {
        if functions.len() >= SLOTS {
            return Err(NoRoom::Slots);
        }
        let bridge = Description { id: (0x1b36, 0x0008), class: 0x0600, ..Default::default() };
        let mut slots = vec![Slot { config: ConfigSpace::new(&bridge), function: None }];
        let (mut decoders, mut allocator) = (Vec::new(), BarAllocator::new(&windows));
        let mut slots_with_pin = Vec::new();
        for (slot, function) in (1..).zip(functions) {
            let description = function.describe();
            if description.has_interrupt_pin {
                function.connect_pin(line_for(slot));
                slots_with_pin.push(slot);
            }
            let mut config = ConfigSpace::new(&description);
            for bar in description.bars {
                config.define_bar(bar, allocator.assign(bar).ok_or(NoRoom::Addresses(bar.size))?);
                let (slot, function) = (slot.into(), function.clone());
                decoders.push(Decoder { slot, function, bar, placed: None });
            }
            slots.push(Slot { config, function: Some(function) });
        }
        // Map memory before binding any ioeventfd. In the other order, KVM takes milliseconds.
        decoders.sort_by_key(|decoder| decoder.bar.kind != BarKind::Memory64);
        let state = Mutex::new(State { address: 0, slots, decoders });
        Ok(Self {
            bus: Arc::downgrade(bus),
            windows,
            slots_with_pin,
            state,
            at_power_on: OnceLock::new(),
        })
    }

    /// The slots whose function has an interrupt pin.
    pub fn slots_with_pin(&self) -> &[u8] {
        &self.slots_with_pin
    }

    /// Maps the BARs at their assigned addresses, and records this state as the one to reset to.
    pub fn map_bars(&self) -> Result {
        self.move_bars(&mut self.state.lock())?;
        self.at_power_on.get_or_init(|| self.save());
        Ok(())
    }

    /// Maps each BAR at the address in its register. A BAR that lies outside the windows, or
    /// overlaps one that is already mapped, stays unmapped until that changes.
    fn move_bars(&self, State { slots, decoders, .. }: &mut State) -> Result {
        let Some(bus) = self.bus.upgrade() else { return Ok(()) };
        let wanted = |decoder: &Decoder| {
            let start = slots[decoder.slot].config.decoded_address(decoder.bar)?;
            let range = start..start.checked_add(decoder.bar.size)?;
            self.windows.contains(decoder.bar.space(), &range).then_some(range)
        };
        for decoder in decoders.iter_mut() {
            decoder.remove_unless_at(&bus, wanted(decoder).as_ref())?;
        }
        for index in 0..decoders.len() {
            let Decoder { bar, placed: None, .. } = &decoders[index] else { continue };
            let Some(range) = wanted(&decoders[index]) else { continue };
            if !decoders.iter().any(|other| other.overlaps(bar.space(), &range)) {
                decoders[index].place(&bus, range)?;
            }
        }
        Ok(())
    }
}

impl Lifecycle for Root {
    fn reset(&self) -> Result {
        self.at_power_on.get().map_or(Ok(()), |state| self.restore(state))
    }
}

impl Snapshot for Root {
    type State = RootState;

    fn save(&self) -> RootState {
        let State { address, slots, decoders } = &*self.state.lock();
        RootState {
            address: *address,
            configs: slots.iter().map(|slot| slot.config.clone()).collect(),
            placed: decoders.iter().map(|decoder| decoder.placed.clone()).collect(),
        }
    }

    fn restore(&self, saved: &RootState) -> Result {
        let State { address, slots, decoders } = &mut *self.state.lock();
        let Some(bus) = self.bus.upgrade() else { return Ok(()) };
        *address = saved.address;
        for (slot, config) in slots.iter_mut().zip(&saved.configs) {
            slot.config.clone_from(config);
            if let Some(function) = &slot.function {
                function.set_control(config.control())?;
            }
        }
        for (decoder, range) in decoders.iter_mut().zip(&saved.placed) {
            decoder.remove_unless_at(&bus, range.as_ref())?;
        }
        for (decoder, range) in decoders.iter_mut().zip(&saved.placed) {
            if let (None, Some(range)) = (&decoder.placed, range) {
                decoder.place(&bus, range.clone())?;
            }
        }
        Ok(())
    }
}

impl Decoder {
    fn place(&mut self, bus: &Bus, range: Range<u64>) -> Result {
        let device = BarDevice { function: self.function.clone(), bar: self.bar.index };
        bus.insert_bar(self.bar.space(), range.clone(), Arc::new(device));
        self.function.place_bar(self.bar.index, Some(range.start))?;
        self.placed = Some(range);
        Ok(())
    }

    fn remove_unless_at(&mut self, bus: &Bus, wanted: Option<&Range<u64>>) -> Result {
        if let Some(old) = self.placed.take_if(|old| Some(&*old) != wanted) {
            self.function.place_bar(self.bar.index, None)?;
            bus.remove_bar(self.bar.space(), old.start);
        }
        Ok(())
    }

    fn overlaps(&self, space: Space, range: &Range<u64>) -> bool {
        let overlaps = |ours: &Range<u64>| ours.start < range.end && range.start < ours.end;
        self.bar.space() == space && self.placed.as_ref().is_some_and(overlaps)
    }
}

impl Root {
    pub(super) fn address(&self) -> u32 {
        self.state.lock().address
    }

    pub(super) fn set_address(&self, address: u32) {
        self.state.lock().address = address;
    }

    /// `target` is the slot times 8, plus the number of the function in it.
    pub(super) fn read_config(&self, target: usize, offset: usize, data: &mut [u8]) -> Result {
        let mut state = self.state.lock();
        let Some(slot) = state.slot(target, offset + data.len()) else { return Ok(()) };
        slot.config.read(offset, data);
        slot.function.as_ref().map_or(Ok(()), |function| function.read_config(offset, data))
    }

    pub(super) fn write_config(&self, target: usize, offset: usize, data: &[u8]) -> Result {
        let mut state = self.state.lock();
        let Some(slot) = state.slot(target, offset + data.len()) else { return Ok(()) };
        slot.config.write(offset, data);
        if let Some(function) = &slot.function {
            function.set_control(slot.config.control())?;
            function.write_config(offset, data)?;
        }
        self.move_bars(&mut state)
    }
}

impl State {
    /// Each slot has only function 0, and no extended configuration space.
    fn slot(&mut self, target: usize, end: usize) -> Option<&mut Slot> {
        self.slots.get_mut(target / 8).filter(|_| target.is_multiple_of(8) && end <= config::SIZE)
    }
}

/// Assigns the initial BAR addresses, as firmware would.
struct BarAllocator([Option<AddressAllocator>; 3]);

impl BarAllocator {
    fn new(windows: &Windows) -> Self {
        Self([&windows.ports, &windows.memory32, &windows.memory64].map(|window| {
            AddressAllocator::new(window.start, window.end.saturating_sub(window.start)).ok()
        }))
    }

    fn assign(&mut self, bar: Bar) -> Option<u64> {
        let [ports, memory32, memory64] = &mut self.0;
        let take = |window: &mut Option<AddressAllocator>, size, policy| {
            window.as_mut()?.allocate(size, size, policy).ok().map(|range| range.start())
        };
        // A page to itself lets the guest map one BAR without its neighbours.
        let pages = bar.size.max(PAGE);
        match bar.kind {
            BarKind::Ports => take(ports, bar.size, AllocPolicy::LastMatch),
            BarKind::Memory32 => take(memory32, pages, AllocPolicy::LastMatch),
            BarKind::Memory64 if pages <= LARGEST_LOW_BAR => {
                take(memory32, pages, AllocPolicy::LastMatch)
                    .or_else(|| take(memory64, pages, AllocPolicy::FirstMatch))
            }
            BarKind::Memory64 => take(memory64, pages, AllocPolicy::FirstMatch),
        }
    }
}

struct BarDevice {
    function: Arc<dyn Function>,
    bar: usize,
}

impl Device for BarDevice {
    fn read(&self, offset: u64, data: &mut [u8]) -> Result {
        self.function.read_bar(self.bar, offset, data)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result {
        self.function.write_bar(self.bar, offset, data)
    }
}

//! vCPU commands and device snapshots, on real KVM with guests of a few instructions.

use std::io::Write;
use std::time::{Duration, Instant};

use tandem_devices::host::Space;
use tandem_devices::mailbox::RemoteEntry;
use tandem_devices::observer::Observers;
use tandem_devices::stream::Stream;
use tandem_link::{Event, LocalLink, Membership, Request};
use tandem_spec::{GuestSpec, Mode};

use super::*;
use crate::arch::Registers;
use crate::debug::{Motion, Stops};
use crate::devices::MailboxEnd;
use crate::kvm::hooks::Hooks;
use crate::kvm::vcpu::Answer;

/// Where the code starts, just after the Multiboot header.
const ENTRY: u64 = 0x10_0020;

struct Rig {
    boot: Boot,
    console: Arc<Stream>,
    end: Membership,
    stops: Arc<Stops>,
}

/// The plan of a guest that starts at the first byte of the 32-bit `code`.
fn plan_for(code: &[u8]) -> BootPlan {
    let header = [0x1bad_b002u32, 1 << 16, 0xe451_4ffe, 1 << 20, 1 << 20, 0, 0, 0x10_0020];
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[header.map(u32::to_le_bytes).as_flattened(), code].concat()).unwrap();
    let spec = GuestSpec {
        kernel: Some(file.path().into()),
        memory: Some(4 << 20),
        share: vec![".".parse().unwrap()],
        ..GuestSpec::default()
    };
    BootPlan::new(&spec, [].into_iter()).unwrap()
}

/// A guest that stands paused before the first byte of the 32-bit `code`.
fn paused(code: &[u8]) -> Rig {
    start_paused(&plan_for(code), LocalLink::default().join(Request::default()).unwrap())
}

fn start_paused(plan: &BootPlan, end: Membership) -> Rig {
    let console = Stream::new(true, None);
    let mailbox = MailboxEnd {
        end: end.clone(),
        mode: Mode::Both,
        role: Default::default(),
        observers: Observers::default(),
    };
    let stops = Arc::new(Stops::new().unwrap());
    let hooks = Hooks { stops: Some(stops.clone()), ..Hooks::default() };
    let resources = BootResources {
        console: console.clone(),
        mailboxes: vec![mailbox],
        ivshmem: Vec::new(),
        hooks,
    };
    let mut boot = Boot::new(plan, resources).unwrap();
    boot.start(plan, true).unwrap();
    let rig = Rig { boot, console, end, stops };
    assert_eq!(rig.next_stop(), Stop::Booted);
    rig.tell(Command::Debug(Motion::Continue, Vec::new()));
    rig
}

fn deadline() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(120))
}

impl Rig {
    fn tell(&self, command: Command) {
        let answer = self.boot.ask(0, command, deadline());
        assert!(matches!(answer, Some(Answer::Done)), "{answer:?}");
    }

    fn all_registers(&self) -> Registers {
        self.boot.vcpus()[0].as_ref().unwrap().registers
    }

    fn registers(&self) -> kvm_bindings::kvm_regs {
        self.all_registers().general
    }

    fn next_stop(&self) -> Stop {
        EventFlag::wait_for_any([&self.stops.raised], deadline());
        self.stops.raised.take();
        self.stops.queue.lock().pop_front().unwrap().1
    }

    fn step(&self) {
        self.tell(Command::Debug(Motion::Step, Vec::new()));
        self.boot.resume();
        assert_eq!(self.next_stop(), Stop::Stepped);
    }

    /// Lets the guest run until it has made `more` exits, and pauses it.
    fn run_for(&self, more: u64) {
        let exits = || self.boot.counters().mmio_exits + self.boot.counters().port_exits;
        let (wanted, deadline) = (exits() + more, deadline());
        self.boot.resume();
        while exits() < wanted {
            assert!(Some(Instant::now()) < deadline);
            std::thread::yield_now();
        }
        self.boot.pause();
    }
}

/// `again: xadd [0xd0000000], ebx; inc ecx; jmp again`. The first instruction takes two exits, a
/// read and a write, at an address where nothing answers.
const READ_AND_WRITE: &[u8] = b"\x0f\xc1\x1d\x00\x00\x00\xd0\x41\xeb\xf6";

#[test]
fn a_pause_leaves_no_instruction_half_done() {
    let rig = paused(READ_AND_WRITE);
    for _ in 0..300 {
        rig.run_for(2);
        let registers = rig.registers();
        let finished = registers.rcx + u64::from(registers.rip == ENTRY + 7);
        assert_eq!(rig.boot.counters().mmio_exits, 2 * finished, "at {:#x}", registers.rip);
    }
}

#[test]
fn a_step_runs_one_instruction_also_one_that_exits() {
    let rig = paused(READ_AND_WRITE);
    for (offset, exits) in [(7, 2), (8, 2), (0, 2), (7, 4)] {
        rig.step();
        assert_eq!((rig.registers().rip, rig.boot.counters().mmio_exits), (ENTRY + offset, exits));
    }
    let mut registers = rig.all_registers();
    registers.general.rcx = 41;
    rig.tell(Command::WriteRegisters(registers.into()));
    rig.step();
    assert_eq!(rig.registers().rcx, 42);
    rig.tell(Command::Debug(Motion::Continue, Vec::new()));
    rig.run_for(10);
}

#[test]
fn a_restored_vcpu_goes_on_from_where_it_was_saved() {
    let rig = paused(READ_AND_WRITE);
    rig.run_for(10);
    let (before, saved) = (rig.all_registers(), rig.boot.ask(0, Command::Save, deadline()));
    let Some(Answer::Saved(state)) = saved else { panic!("{saved:?}") };
    rig.run_for(10);
    assert_ne!(rig.all_registers(), before);
    rig.tell(Command::Restore(state.clone(), state.tsc));
    assert_eq!(rig.all_registers(), before);
    rig.run_for(10);
    assert!(rig.registers().rcx > before.general.rcx);
}

#[test]
fn a_vcpu_that_waits_for_the_consoles_reader_pauses_and_loses_nothing() {
    // mov edx, 0x3f8; again: out dx, al; inc eax; jmp again
    let rig = paused(b"\xba\xf8\x03\x00\x00\xee\x40\xeb\xfc");
    rig.run_for(64 << 10);
    assert_eq!(rig.registers().rip, ENTRY + 6);
    rig.run_for(1);
    let printed = rig.console.read(usize::MAX, deadline()).unwrap();
    assert!(printed.into_iter().eq((0..=255).cycle().skip(2).take((64 << 10) + 1)));
}

#[test]
fn all_devices_go_back_to_a_saved_state_and_to_that_of_power_on() {
    let out = |port: u16, value: u32| {
        [&b"\x66\xba"[..], &port.to_le_bytes(), b"\xb8", &value.to_le_bytes(), b"\xef"].concat()
    };
    // Moves the first BAR of the mailbox and of the share, and writes to the CMOS memory.
    let code = [
        out(0xcf8, 0x8000_0810),
        out(0xcfc, 0xd000_0000),
        out(0xcf8, 0x8000_1010),
        out(0xcfc, 0xd100_0000),
        out(0x70, 0x5a40),
        // Writes the mailbox's IEN and the share's device status, and then repeats the second.
        b"\xc7\x05\x08\x00\x00\xd0\x03\x00\x00\x00\xc6\x05\x14\x00\x00\xd1\x01\xeb\xf7".to_vec(),
    ];
    let rig = paused(&code.concat());
    let devices = rig.boot.devices();
    let at_power_on = devices.save();
    rig.run_for(8);
    devices.quiesce().unwrap();
    rig.end.incoming(Event::Data(4)).raise();
    let saved = devices.save();

    devices.reset().unwrap();
    assert_eq!(devices.save(), at_power_on);
    devices.restore(&saved).unwrap();
    assert_eq!(devices.save(), saved);
    devices.resume().unwrap();
    let registers = rig.boot.mailboxes()[0].inspect().registers;
    assert_eq!((registers.ien, registers.istatus), (3, 1 << 4));
}

#[test]
fn a_bar_that_a_remote_moves_into_the_top_of_its_ram_stays_unmapped() {
    const WORD_PAGE: u64 = 4096;
    let end = LocalLink::default().join(Request::default()).unwrap();
    let (size, entry) = (end.memory().size(), RemoteEntry { address: 1 << 20, is_64_bit: false });
    let plan = plan_for(READ_AND_WRITE).for_remote(Mode::Both).unwrap().at(end.memory(), entry);
    let rig = start_paused(&plan.unwrap(), end);
    let (bus, mut word) = (rig.boot.bus(), [0; 4]);
    // Selects the mailbox's BAR 5. The first use of its page of words maps that page.
    bus.write(Space::Ports, 0xcf8, &0x8000_0824_u32.to_le_bytes()).unwrap();
    bus.read(Space::Ports, 0xcfc, &mut word).unwrap();
    let page = u64::from(u32::from_le_bytes(word)) + WORD_PAGE;
    bus.read(Space::Memory, page, &mut word).unwrap();
    let has_page_at = |address| rig.boot.memory().ranges().iter().any(|it| it.start == address);
    assert!(has_page_at(page));

    for (address, is_mapped) in [(size - 2 * WORD_PAGE, false), (size, true)] {
        bus.write(Space::Ports, 0xcfc, &address.to_le_bytes()[..4]).unwrap();
        assert_eq!(has_page_at(address + WORD_PAGE), is_mapped);
    }
}

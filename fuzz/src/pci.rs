//! Configuration space, the MSI-X table and ivshmem's registers. The fake host panics at a call
//! that KVM would refuse.

use std::sync::Arc;

use tandem_devices::bus::{Bus, Device};
use tandem_devices::fake::{FakeHost, FakeLoop};
use tandem_devices::host::Space;
use tandem_devices::ivshmem::Ivshmem;
use tandem_devices::mailbox::Mailbox;
use tandem_devices::observer::Observers;
use tandem_devices::pci::{ConfigPorts, Control, Ecam, Function, Root, Windows};
use tandem_link::ivshmem::{Broker, BrokerOptions, Client};
use tandem_link::{JoinDeadline, LocalLink, Membership, Request};
use tandem_spec::Mode;

use crate::input::Input;

const MODES: [Mode; 3] = [Mode::Simple, Mode::Receive, Mode::Both];
const WINDOW: u32 = 3 << 30;

fn new_mailbox(host: &Arc<FakeHost>, mode: Mode) -> (Arc<Mailbox>, Membership) {
    let end = LocalLink::default().join(Request { shm_size: Some(8192), side: None }).unwrap();
    (
        Mailbox::new(
            host.clone(),
            &FakeLoop::default(),
            end.clone(),
            mode,
            Default::default(),
            Observers::default(),
        )
        .unwrap(),
        end,
    )
}

/// Two mailboxes whose BARs move and collide. Turning decoding off must undo everything.
pub fn pci_config(bytes: &[u8]) -> bool {
    let (input, host, bus) =
        (&mut Input(bytes), Arc::new(FakeHost::default()), Arc::new(Bus::default()));
    let devices = [(); 2].map(|()| new_mailbox(&host, input.pick(&MODES)));
    let windows = Windows {
        ports: 0x1000..0x1_0000,
        memory32: WINDOW.into()..4 << 30,
        memory64: 4 << 30..1 << 40,
        end_of_low_ram: 1 << 30,
    };
    let functions = devices.iter().map(|it| it.0.clone() as _).collect();
    let root = Arc::new(Root::new(&bus, windows, functions, |_| Arc::new(|_| {})).unwrap());
    root.map_bars().unwrap();
    let (ecam, root) = (Ecam(root.clone()), ConfigPorts(root));
    let select = |slot: u32, offset: u32| {
        root.write(0, &(1 << 31 | slot << 11 | offset).to_le_bytes()).unwrap()
    };
    let mut has_answered = false;
    for (slot, bar) in [1, 2].into_iter().flat_map(|slot| [0, 1, 2, 4, 5].map(|bar| (slot, bar))) {
        select(slot, 0x10 + 4 * bar);
        root.write(
            4,
            &(if bar == 4 { 0x1000 } else { WINDOW } + input.word() % 0x8000).to_le_bytes(),
        )
        .unwrap();
    }
    while input.has_more() {
        let mut data = input.access();
        let (space, base) = input.pick(&[(Space::Memory, WINDOW), (Space::Ports, 0x1000)]);
        let near = u64::from(base + (input.word() & 0x7fff & input.pick(&[!0, !3, !0xfff])));
        match input.below(8) {
            0 => root.write(input.below(8) as u64, &data).unwrap(),
            1 => root.read(input.below(8) as u64, &mut data).unwrap(),
            6 => ecam
                .write((input.word() & 0x1_9fff & input.pick(&[!0, !0xf00])).into(), &data)
                .unwrap(),
            7 => ecam.read((input.word() & 0xf_ffff).into(), &mut data).unwrap(),
            2 => bus.write(space, near, &data).unwrap(),
            3 => {
                bus.read(space, near, &mut data).unwrap();
                has_answered |= data.iter().any(|&byte| byte != 0xff);
            }
            _ => {
                select(input.word() % 4, input.word() % 0x50);
                let any = input.word();
                root.write(4, &input.pick(&[base + (any & 0x7fff), any, 0, 7, !0]).to_le_bytes())
                    .unwrap();
            }
        }
    }
    for slot in [1, 2] {
        let mut identity = [0; 4];
        select(slot, 0);
        root.read(4, &mut identity).unwrap();
        assert_eq!(identity, [0xf4, 0x1a, 0x11, 0x11]);
        select(slot, 4);
        root.write(4, &[0; 4]).unwrap();
    }
    assert!(host.is_unwired());
    has_answered
}

/// The table must read back as plain memory would, with the rules of the PCI specification.
pub fn msix(bytes: &[u8]) -> bool {
    let (input, host) = (&mut Input(bytes), Arc::new(FakeHost::default()));
    let (device, _end) = new_mailbox(&host, Mode::Both);
    device
        .set_control(Control { bus_master: true, msix_enabled: true, ..Control::default() })
        .unwrap();
    let mut table = [[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]; 17].concat();
    let mut has_written = false;
    while input.has_more() {
        let (mut data, span) = (input.access(), input.pick(&[0x120, 0x120, 0x1000]));
        let offset = input.below(span) & input.pick(&[!0, !3, !7]);
        if input.one_in(2) {
            device.read_bar(1, offset as u64, &mut data).unwrap();
            assert!(
                (offset..).zip(data).all(|(at, byte)| byte == table.get(at).copied().unwrap_or(0))
            );
            continue;
        }
        device.write_bar(1, offset as u64, &data).unwrap();
        if matches!(data.len(), 4 | 8) && offset.is_multiple_of(data.len()) && offset < table.len()
        {
            let writable =
                |at: usize| [0xff, 0xff, 0xff, u8::from(at.is_multiple_of(4))][at % 16 / 4];
            (offset..).zip(data).for_each(|(at, byte)| table[at] = byte & writable(at));
            has_written = true;
        }
    }
    assert_eq!(host.take_interrupts(), []);
    has_written
}

/// Only a well-formed doorbell for a vector that exists may reach the other peer.
pub fn ivshmem_registers(bytes: &[u8]) -> bool {
    let (input, host, folder) =
        (&mut Input(bytes), Arc::new(FakeHost::default()), tempfile::tempdir().unwrap());
    let path = folder.path().join("socket");
    let options = BrokerOptions { shm_size: Some(4096), vectors: 2, ..BrokerOptions::default() };
    let _broker = Broker::start(&path, options).unwrap();
    let [other, own] =
        [(); 2].map(|()| Client::join(&path, 2, JoinDeadline::new(None, &[])).unwrap());
    let targets = [0, 1].map(|vector| own.doorbell(other.id(), vector).unwrap());
    let events = Arc::new(FakeLoop::default());
    let device = Ivshmem::new(
        host.clone(),
        events.clone(),
        own.clone(),
        input.pick(&MODES),
        Observers::default(),
    )
    .unwrap();
    let mut has_rung = false;
    while input.has_more() {
        let (bar, any, mut data) = (input.below(2), input.below(0x1000), input.access());
        let offset = input.pick(&[12, 12, 8, 28, 0x800, any]);
        let mut due = [false; 2];
        match input.below(5) {
            0 => device.read_bar(bar, offset as u64, &mut data).unwrap(),
            1 => {
                let [bus_master, msix_enabled, function_masked] = [(); 3].map(|()| input.one_in(2));
                device
                    .set_control(Control {
                        bus_master,
                        msix_enabled,
                        function_masked,
                        ..Control::default()
                    })
                    .unwrap();
            }
            choice => {
                if choice > 2 {
                    data = vec![input.byte() % 3, 0, input.byte() % 3, 0];
                }
                device.write_bar(bar, offset as u64, &data).unwrap();
                due = [0, 1].map(|vector| (bar, offset) == (0, 12) && data == [vector, 0, 0, 0]);
            }
        }
        events.run();
        host.take_interrupts();
        assert_eq!(targets.each_ref().map(|signal| signal.take()), due);
        has_rung |= due != [false; 2];
    }
    has_rung
}

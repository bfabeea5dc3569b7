//! What real KVM cannot show at will. tests/kvm checks the contract as a guest sees it.

use tandem_link::{LocalLink, Membership, Request};

use super::*;
use crate::bus::{Bus, Device, Space};
use crate::fake::{FakeHost, StalledLoop};
use crate::pci::{Root, Windows};

struct Rig {
    host: Arc<FakeHost>,
    mailbox: Arc<Mailbox>,
    link: LocalLink,
    _end: Membership,
}

impl Rig {
    fn new(mode: Mode) -> Self {
        let (host, link) = (Arc::new(FakeHost::default()), LocalLink::default());
        let end = link.join(Request::default()).unwrap();
        let mailbox =
            Mailbox::new(host.clone(), &mut StalledLoop, end.clone(), mode, None).unwrap();
        Self { host, mailbox, link, _end: end }
    }

    fn read(&self, bar: usize, offset: u64) -> u32 {
        let mut data = [0xff; 4];
        self.mailbox.read_bar(bar, offset, &mut data).unwrap();
        u32::from_le_bytes(data)
    }

    fn write(&self, bar: usize, offset: u64, value: u32) {
        self.mailbox.write_bar(bar, offset, &value.to_le_bytes()).unwrap();
    }
}

#[test]
fn simple_collects_signals_that_the_event_loop_has_not_seen() {
    let rig = Rig::new(Mode::Simple);
    let peer = rig.link.join(Request::default()).unwrap().peer();
    let control = Control { bus_master: true, msix_enabled: true, function_masked: false };
    rig.mailbox.set_control(control).unwrap();
    rig.write(REGISTER_BAR, 0x08, 0xff);

    peer.signal(Event::Data(1)).raise();
    assert_eq!(rig.read(MSIX_BAR, 0x800), 1);
    peer.signal(Event::Data(2)).raise();
    assert_eq!(rig.read(REGISTER_BAR, 0x04), 0b110);
    peer.signal(Event::Data(2)).raise();
    rig.write(MSIX_BAR, 12, 0);
    assert_eq!(rig.read(REGISTER_BAR, 0x04), 0b110);
    assert_eq!(rig.host.0.lock().sent.len(), 1, "all three came while the vector was masked");
}

#[test]
fn ioeventfds_move_to_the_new_eventfds_when_the_peer_leaves() {
    let rig = Rig::new(Mode::Both);
    rig.mailbox.place_bar(DOORBELL_BAR, Some(0xc000_0000)).unwrap();
    let peer = rig.link.join(Request::default()).unwrap();
    let (old, _keep_alive) = (rig.host.0.lock().traps.clone(), rig.mailbox.end.peer());
    drop(peer);
    let new = rig.host.0.lock().traps.clone();
    assert_eq!(new.len(), 16);
    assert!(old.iter().zip(new).all(|(old, new)| old.0 == new.0 && old.1 != new.1));
    assert_eq!(rig.read(REGISTER_BAR, 0x0c), 1 << 16);
}

/// The fake panics at a call that KVM would refuse.
#[test]
fn random_accesses_never_panic_and_decoding_off_undoes_all() {
    for (seed, mode) in (0..).zip([Mode::Simple, Mode::Receive, Mode::Both]) {
        let (rig, bus) = (Rig::new(mode), Arc::new(Bus::default()));
        let windows = Windows {
            ports: 0x1000..0x1_0000,
            memory32: 3 << 30..4 << 30,
            memory64: 4 << 30..1 << 40,
        };
        let root = Root::new(&bus, windows, vec![rig.mailbox.clone()]).unwrap();
        root.settle().unwrap();
        let configure = |offset: u32, value: u32| {
            root.write(0, &(0x8000_0800 | offset).to_le_bytes()).unwrap();
            root.write(4, &value.to_le_bytes()).unwrap();
        };
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..100_000 {
            let mut data = random.u64(..).to_le_bytes();
            let data = &mut data[..random.choice([1, 2, 3, 4, 4, 4, 8]).unwrap()];
            let (bar, end) = (random.usize(..6), random.choice([64, 0x130, 0x1000]).unwrap());
            let offset = random.u64(..end) & random.choice([!0, !3]).unwrap();
            match random.u8(..5) {
                0 => rig.mailbox.read_bar(bar, offset, data).unwrap(),
                1 => rig.mailbox.write_bar(bar, offset, data).unwrap(),
                2 => root.write(offset % 8, data).unwrap(),
                3 => bus.write(Space::Memory, (3 << 30) + random.u64(..0x4000), data).unwrap(),
                // Mostly to a few pages, so that the BARs collide.
                _ => configure(
                    random.u32(..0x50),
                    random.u32(..) & 0x3fff | random.choice([0, 2 << 30, 3 << 30]).unwrap(),
                ),
            }
        }
        configure(4, 0);
        let record = rig.host.0.lock();
        assert!(record.traps.is_empty() && record.mapped.is_empty() && record.attached.is_empty());
    }
}

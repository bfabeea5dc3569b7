//! What real KVM cannot show at will. tests/kvm checks the contract as a guest sees it.

use tandem_link::{LocalLink, Membership, Request};

use super::*;
use crate::fake::{FakeHost, FakeLoop};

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
            Mailbox::new(host.clone(), &mut FakeLoop::default(), end.clone(), mode, None).unwrap();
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

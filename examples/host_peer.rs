//! Tests the Linux driver against a coprocessor that dies in the middle of an exchange and
//! returns. The argument is the guest's bzImage.

use std::time::Duration;
use tandem::{Error, Event, HostPeer, Link, Vm};

const TIMEOUT: Duration = Duration::from_secs(120);

/// Acknowledges and answers `count` pings.
fn answer(peer: &HostPeer, count: usize) -> Result<(), Error> {
    for _ in 0..count {
        peer.receive(0, TIMEOUT)?;
        peer.signal(Event::Data(0))?;
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let link = Link::local();
    let vm = Vm::builder(std::env::args().nth(1).expect("a kernel"))
        .cmdline("mbox_pp.iterations=100 mbox_pp.timeout_ms=100000")
        .link(link.clone())
        .start()?;
    vm.wait_ready(TIMEOUT)?;

    let peer = HostPeer::join(&link)?;
    vm.run("echo run > /proc/mbox_pp/control &", TIMEOUT)?;
    answer(&peer, 40)?;
    peer.wait(Event::Data(0), TIMEOUT)?;
    drop(peer);
    vm.wait_for("mbox_pp: gave up after 40 iterations: the peer left", TIMEOUT)?;

    let peer = HostPeer::join(&link)?;
    vm.run("echo run > /proc/mbox_pp/control &", TIMEOUT)?;
    answer(&peer, 100)?;
    vm.wait_for("mbox_pp: made 100 iterations", TIMEOUT)?;
    Ok(())
}

//! Runs the ping-pong module between two Linux guests. The argument is their bzImage.

use std::time::Duration;
use tandem::{Mode, Pair, Vm};

fn main() -> Result<(), tandem::Error> {
    let guest = Vm::builder(std::env::args().nth(1).expect("a kernel"))
        .cmdline("quiet mbox_pp.iterations=100");
    let pair = Pair::builder(guest.clone(), guest).modes(Mode::Both, Mode::Receive).start()?;
    let timeout = Duration::from_secs(120);
    pair.wait_ready(timeout)?;

    let output = pair.a.run("echo run > /proc/mbox_pp/control && dmesg", timeout)?;
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stdout).contains("mbox_pp: made 100 iterations"));
    assert_eq!(pair.a.stats().mailboxes[0].signals_sent_by_vmm, 0);
    Ok(())
}

//! Waits for gdb, and holds the processor for it at the first boot and at a crash.

use std::os::fd::AsFd;
use std::path::Path;

use gdbstub::stub::DisconnectReason;
use tandem_machine::Stop;
use tandem_os::{EventFlag, await_readable};
use tandem_spec::GdbAddress;

use crate::debuggee::{Debuggee, Setup};
use crate::listener::Listener;
use crate::processor::Processor;
use crate::session::{Failure, converse};

/// Serves one gdb after another, until `ended` is raised. `address` is the one that the user knows.
pub fn serve(
    listener: &Listener,
    address: &GdbAddress,
    debuggee: Box<dyn Debuggee>,
    setup: Setup,
    ended: &EventFlag,
) {
    let command = gdb_command(address, &setup);
    let mut processor = Processor::new(debuggee, setup);
    if let Err(error) = serve_all(listener, &command, &mut processor, ended) {
        processor.debuggee.say(&format!("can no longer be debugged, and is stopped: {error}"));
        processor.debuggee.kill();
    }
    processor.debuggee.release();
}

fn serve_all(
    listener: &Listener,
    command: &str,
    processor: &mut Processor,
    ended: &EventFlag,
) -> Result<(), Failure> {
    let (stops, mut has_booted, mut is_waiting) = (processor.setup.stops.clone(), false, false);
    while !ended.is_raised() {
        while let Some((vcpu, stop)) = processor.take_stop() {
            match stop {
                Stop::Booted if !has_booted || is_waiting => {
                    (has_booted, is_waiting) = (true, true);
                    processor.stop();
                    processor.debuggee.say(&format!("waits for gdb: {command}"));
                }
                Stop::Crashed(outcome) if !is_waiting => {
                    is_waiting = true;
                    processor.stop();
                    let what = processor.see_crash(vcpu, outcome);
                    processor.debuggee.say(&format!("{what}; it waits for gdb: {command}"));
                }
                _ if !is_waiting => processor.run_free(),
                _ => {}
            }
        }
        let callers = has_booted.then(|| listener.as_fd());
        await_readable([ended.as_fd(), stops.raised.as_fd()].into_iter().chain(callers), None)?;
        if let Some(stream) = if has_booted { listener.try_accept()? } else { None } {
            processor.stop();
            match converse(&stream, processor, ended) {
                Ok(DisconnectReason::Kill) => {
                    // If the guest ran on meanwhile, it could still pass.
                    processor.debuggee.kill();
                    EventFlag::wait_for_any([ended], None);
                }
                Ok(_) => {}
                Err(error) => {
                    processor.debuggee.say(&format!("has lost gdb, and goes on: {error}"))
                }
            }
            is_waiting = false;
            processor.stop();
            processor.run_free();
        }
    }
    Ok(())
}

fn gdb_command(address: &GdbAddress, setup: &Setup) -> String {
    let absolute =
        |path: &Path| std::path::absolute(path).unwrap_or(path.into()).display().to_string();
    let mut words = vec!["gdb".to_string()];
    words.extend(setup.symbols.as_deref().map(absolute));
    if let Some(scripts) = &setup.scripts {
        words.extend(["-x".into(), absolute(scripts)]);
    }
    if !setup.support.has_watchpoints {
        words.extend(["-ex".into(), "set can-use-hw-watchpoints 0".into()]);
    }
    let target = match address {
        GdbAddress::Socket(path) => absolute(path),
        GdbAddress::Port(_) => address.to_string(),
    };
    words.extend(["-ex".into(), format!("target remote {target}")]);
    let words = Vec::from_iter(words.iter().map(|it| it.replace(char::is_control, "?")));
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

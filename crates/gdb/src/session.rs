//! One connection of gdb: passes its packets to the processor, and the processor's stops to it.

use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as State;
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason as Reason};
use gdbstub::target::ext::breakpoints::WatchKind;
use tandem_machine::{Stop, Trigger};
use tandem_os::{EventFlag, await_readable};

use crate::processor::Processor;
use crate::target::thread_of;

const CANNOT_STEP: &str = "This host's KVM cannot step in user mode, which gdb also does to leave a breakpoint. \
    Delete that breakpoint to go on, or start Tandem with --emulate.";

pub(crate) type Failure = Box<dyn std::error::Error>;

struct Client<'a>(BufWriter<&'a UnixStream>);

impl Connection for Client<'_> {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.0.write_all(&[byte])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Client<'_> {
    /// Has gdb print a line. It takes such a packet only while the target runs.
    fn print(&mut self, line: &str) -> io::Result<()> {
        self.send(&format!(
            "O{}0a",
            String::from_iter(line.bytes().map(|byte| format!("{byte:02x}")))
        ))
    }

    fn send(&mut self, packet: &str) -> io::Result<()> {
        write!(self.0, "${packet}#{:02x}", packet.bytes().fold(0, u8::wrapping_add))
    }
}

/// One connection, from its first packet until gdb leaves or the guest ends.
pub(crate) fn converse(
    stream: &UnixStream,
    processor: &mut Processor,
    ended: &EventFlag,
) -> Result<DisconnectReason, Failure> {
    let mut state = GdbStub::new(Client(BufWriter::new(stream))).run_state_machine(processor)?;
    let (mut input, mut is_running) = (Input { stream, unread: Default::default() }, false);
    loop {
        state = match state {
            State::Idle(mut stub) => {
                is_running = false;
                // gdbstub leaves an acknowledgement in the buffer.
                stub.borrow_conn().flush()?;
                match input.next([ended])? {
                    Some(byte) => stub.incoming_data(processor, byte)?,
                    None => return Ok(DisconnectReason::Disconnect),
                }
            }
            State::Running(mut stub) => {
                let mut reason = None;
                if !std::mem::replace(&mut is_running, true) {
                    reason = processor.cannot_step().map(|vcpu| signal(vcpu, Signal::SIGSTOP));
                    if reason.is_some() {
                        stub.borrow_conn().print(CANNOT_STEP)?
                    } else {
                        processor.go_on()
                    }
                }
                reason = reason.map_or_else(
                    || next_stop(processor, stub.borrow_conn(), ended),
                    |it| Ok(Some(it)),
                )?;
                stub.borrow_conn().flush()?;
                match reason {
                    Some(reason) => stub.report_stop(processor, reason)?,
                    None => match input.next([ended, &processor.setup.stops.raised])? {
                        Some(byte) => stub.incoming_data(processor, byte)?,
                        None => State::Running(stub),
                    },
                }
            }
            State::CtrlCInterrupt(stub) => {
                processor.stop();
                stub.interrupt_handled(processor, Some(signal(0, Signal::SIGINT)))?
            }
            State::Disconnected(mut stub) => {
                // gdbstub does not answer `vKill`, and gdb waits for that.
                if stub.get_reason() == DisconnectReason::Kill {
                    stub.borrow_conn().send("OK")?;
                }
                let _ = stub.borrow_conn().flush();
                return Ok(stub.get_reason());
            }
        };
    }
}

fn signal(vcpu: usize, signal: Signal) -> Reason<u64> {
    Reason::SignalWithThread { tid: thread_of(vcpu), signal }
}

/// Why the running processor has stopped, if it has.
fn next_stop(
    processor: &mut Processor,
    client: &mut Client,
    ended: &EventFlag,
) -> io::Result<Option<Reason<u64>>> {
    while let Some((vcpu, stop)) = processor.take_stop() {
        // After a restart, a step ends at the first instruction.
        if stop == Stop::Booted
            && !processor.motions.named.values().any(|it| *it == tandem_machine::Motion::Step)
        {
            processor.go_on();
            continue;
        }
        processor.stop();
        let tid = thread_of(vcpu);
        return Ok(Some(match stop {
            Stop::Booted | Stop::Stepped => signal(vcpu, Signal::SIGTRAP),
            Stop::Breakpoint => Reason::SwBreak(tid),
            Stop::Watched(watch) => match watch.trigger {
                Trigger::Execute => Reason::HwBreak(tid),
                Trigger::Write => {
                    Reason::Watch { tid, kind: WatchKind::Write, addr: watch.address }
                }
                Trigger::Access => {
                    Reason::Watch { tid, kind: WatchKind::ReadWrite, addr: watch.address }
                }
            },
            Stop::Crashed(outcome) => {
                client.print(&format!("vCPU {vcpu} {}.", processor.see_crash(vcpu, outcome)))?;
                signal(vcpu, Signal::SIGSEGV)
            }
        }));
    }
    if !ended.is_raised() {
        return Ok(None);
    }
    let status = processor.debuggee.exit_status();
    // A run that passes also stops its guests. gdb then shows a status that is not 0, which would
    // read as a failure without this line.
    if status == tandem_spec::Outcome::Stopped.exit_status() {
        client.print(
            "The run is over and has stopped the guest. Tandem's own status is the verdict.",
        )?;
    }
    Ok(Some(Reason::Exited(status)))
}

struct Input<'a> {
    stream: &'a UnixStream,
    unread: std::collections::VecDeque<u8>,
}

impl Input<'_> {
    /// gdb's next byte, or `None` once one of `flags` is raised.
    fn next<const N: usize>(&mut self, flags: [&EventFlag; N]) -> io::Result<Option<u8>> {
        if self.unread.is_empty() {
            await_readable(flags.iter().map(|it| it.as_fd()).chain([self.stream.as_fd()]), None)?;
            if EventFlag::raised_among(flags) != 0 {
                return Ok(None);
            }
            let mut bytes = [0; 4096];
            match self.stream.read(&mut bytes)? {
                0 => return Err(io::Error::other("it has closed the connection")),
                count => self.unread.extend(&bytes[..count]),
            }
        }
        Ok(self.unread.pop_front())
    }
}

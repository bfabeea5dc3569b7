//! A 16550A UART, with bounded queues between it and the host in both directions.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, SerialState, Trigger};

use crate::bus::Device;
use crate::host::{Host, Result};
use crate::transcript::Transcript;

/// Typed bytes that wait for the guest; past this, the typist waits.
const INPUT_BACKLOG: usize = 1 << 20;
/// Unread output at which a lossless port makes the guest wait.
const OUTPUT_BACKLOG: usize = 64 << 10;
const RECEIVE_INTERRUPT: u8 = 1;
const REQUEST_TO_SEND: u8 = 2;

/// How a port treats its two parties.
#[derive(Clone, Copy, Debug, Default)]
pub struct SerialOptions {
    /// Make the guest wait for the reader, in place of dropping old output.
    pub lossless: bool,
    /// Keep input back while the guest has the receive interrupt or RTS off. Linux turns both on
    /// when it has opened the port, and throws away what it finds in the UART before that.
    pub hold_early_input: bool,
}

struct Line {
    host: Arc<dyn Host>,
    number: u32,
}

impl Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> std::result::Result<(), Infallible> {
        self.host.pulse(self.number);
        Ok(())
    }
}

struct State {
    /// Gone once the port is closed.
    uart: Option<Serial<Line, NoEvents, Vec<u8>>>,
    input: VecDeque<u8>,
    output: Transcript,
}

/// A serial port: a [`Device`] for the guest, a pair of byte streams for the host.
pub struct SerialPort {
    options: SerialOptions,
    state: Mutex<State>,
    has_output: Condvar,
    has_output_room: Condvar,
    has_input_room: Condvar,
}

impl SerialPort {
    /// A port that interrupts on the legacy line `line`.
    pub fn new(host: Arc<dyn Host>, line: u32, options: SerialOptions) -> Self {
        let uart = Some(Serial::new(Line { host, number: line }, Vec::new()));
        Self {
            options,
            state: Mutex::new(State {
                uart,
                input: VecDeque::new(),
                output: Transcript::default(),
            }),
            has_output: Condvar::new(),
            has_output_room: Condvar::new(),
            has_input_room: Condvar::new(),
        }
    }

    /// Waits for output. Returns 0 once the port is closed and all is read.
    pub fn read_output(&self, into: &mut [u8]) -> usize {
        let mut state = self.state.lock();
        self.has_output.wait_while(&mut state, |s| s.output.unread() == 0 && s.uart.is_some());
        self.has_output_room.notify_all();
        state.output.read(into)
    }

    /// Waits for room and queues the start of `bytes`. Returns 0 once the port is closed.
    pub fn write_input(&self, bytes: &[u8]) -> usize {
        let mut state = self.state.lock();
        self.has_input_room
            .wait_while(&mut state, |s| s.input.len() == INPUT_BACKLOG && s.uart.is_some());
        if state.uart.is_none() {
            return 0;
        }
        let count = bytes.len().min(INPUT_BACKLOG - state.input.len());
        state.input.extend(&bytes[..count]);
        self.feed(&mut state);
        count
    }

    /// Cuts the guest off and wakes all who wait. Output stays readable.
    pub fn close(&self) {
        self.state.lock().uart = None;
        self.has_output.notify_all();
        self.has_output_room.notify_all();
        self.has_input_room.notify_all();
    }

    /// Moves waiting input into the UART's FIFO.
    fn feed(&self, state: &mut State) {
        let Some(uart) = &mut state.uart else { return };
        if state.input.is_empty() || uart.fifo_capacity() == 0 {
            return;
        }
        if self.options.hold_early_input && !is_open(&uart.state()) {
            return;
        }
        let count = uart.enqueue_raw_bytes(state.input.as_slices().0).unwrap_or(0);
        state.input.drain(..count);
        // Waking the typist for every byte would cost more than the bytes.
        if state.input.len() < INPUT_BACKLOG / 2 {
            self.has_input_room.notify_all();
        }
    }
}

fn is_open(uart: &SerialState) -> bool {
    uart.interrupt_enable & RECEIVE_INTERRUPT != 0 && uart.modem_control & REQUEST_TO_SEND != 0
}

impl Device for SerialPort {
    fn read(&self, offset: u64, data: &mut [u8]) -> Result {
        let mut state = self.state.lock();
        if let (Some(uart), Ok(offset), [byte]) = (&mut state.uart, u8::try_from(offset), data) {
            *byte = uart.read(offset);
            self.feed(&mut state);
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result {
        let mut state = self.state.lock();
        let State { uart, output, .. } = &mut *state;
        let (Some(uart), Ok(offset), &[byte]) = (uart, u8::try_from(offset), data) else {
            return Ok(());
        };
        // Neither the line nor a Vec can fail.
        let _ = uart.write(offset, byte);
        let Some(sent) = uart.writer_mut().pop() else {
            self.feed(&mut state);
            return Ok(());
        };
        output.push(sent);
        self.has_output.notify_all();
        self.has_output_room.wait_while(&mut state, |s| {
            self.options.lossless && s.output.unread() >= OUTPUT_BACKLOG && s.uart.is_some()
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::FakeHost;

    const DATA: u64 = 0;
    const INTERRUPT_ENABLE: u64 = 1;
    const MODEM_CONTROL: u64 = 4;
    const LINE_STATUS: u64 = 5;

    fn port(options: SerialOptions) -> SerialPort {
        SerialPort::new(Arc::new(FakeHost::default()), 4, options)
    }

    fn guest_reads(port: &SerialPort) -> Vec<u8> {
        let register = |offset| {
            let mut byte = [0];
            port.read(offset, &mut byte).unwrap();
            byte[0]
        };
        std::iter::from_fn(|| (register(LINE_STATUS) & 1 != 0).then(|| register(DATA))).collect()
    }

    #[test]
    fn input_longer_than_the_fifo_arrives_whole() {
        let port = port(SerialOptions::default());
        let typed: Vec<u8> = (0..=255).cycle().take(5000).collect();
        assert_eq!(port.write_input(&typed), typed.len());
        assert_eq!(guest_reads(&port), typed);
    }

    #[test]
    fn early_input_waits_until_the_port_is_open() {
        let port = port(SerialOptions { hold_early_input: true, ..Default::default() });
        port.write_input(b"ls\n");
        port.write(INTERRUPT_ENABLE, &[RECEIVE_INTERRUPT]).unwrap();
        assert_eq!(guest_reads(&port), b"");
        port.write(MODEM_CONTROL, &[REQUEST_TO_SEND]).unwrap();
        assert_eq!(guest_reads(&port), b"ls\n");
    }

    #[test]
    fn a_lossless_port_loses_nothing_to_a_slow_reader() {
        let port = port(SerialOptions { lossless: true, ..Default::default() });
        let sent: Vec<u8> = (0..251).cycle().take(3 << 20).collect();
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                sent.iter().for_each(|&byte| port.write(DATA, &[byte]).unwrap());
                port.close();
            });
            let mut chunk = [0; 100];
            while let count @ 1.. = port.read_output(&mut chunk) {
                received.extend_from_slice(&chunk[..count]);
            }
        });
        assert!(received == sent);
    }
}

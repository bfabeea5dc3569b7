//! The host's half of the channel to guest/tools/agent.c. docs/architecture.md describes the frames.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use tandem_devices::stream::{Stream, WaitError};
use tandem_machine::AgentPorts;
use tandem_os::EventFlag;

const GREETING: &[u8] = b"TANDEM-AGENT-1\n";
const HEADER: usize = 12;
const LONGEST_FRAME: usize = 64 << 10;
/// Linux's limit on one argument.
pub(crate) const LONGEST_COMMAND: usize = (128 << 10) - 1;

const HELLO: u32 = 0;
const RUN: u32 = 1;
const KILL: u32 = 2;
const STDOUT: u32 = 3;
const STDERR: u32 = 4;
const STATUS: u32 = 5;

#[derive(Debug)]
pub(crate) enum AgentError {
    Wait(WaitError),
    /// The agent cannot serve, now or later.
    Broken(String),
    /// The caller's writer failed.
    Output(io::Error),
}

impl From<WaitError> for AgentError {
    fn from(error: WaitError) -> Self {
        Self::Wait(error)
    }
}

/// One boot's agent. After a call has timed out, the next goes on where that one stopped.
pub(crate) struct Agent {
    ports: AgentPorts,
    /// The port on which the agent's greeting came.
    stream: Option<Arc<Stream>>,
    /// What the hello said, or what has gone wrong since.
    health: Option<Result<(), String>>,
    /// The start of the next frame.
    partial: Vec<u8>,
    /// A command that was given up, and whose status is still to come.
    abandoned: Option<u32>,
}

impl Agent {
    pub(crate) fn new(ports: AgentPorts) -> Self {
        Self { ports, stream: None, health: None, partial: Vec::new(), abandoned: None }
    }

    pub(crate) fn has_greeted(&self) -> bool {
        self.stream.is_some()
    }

    /// Waits until the agent can take a command.
    pub(crate) fn ready(&mut self, deadline: Option<Instant>) -> Result<(), AgentError> {
        if self.health.is_none() {
            let (kind, problem) = self.receive(0, deadline)?;
            let problem = String::from_utf8_lossy(&problem).replace(char::is_control, " ");
            if kind != HELLO {
                return Err(self.mark_broken());
            }
            self.health = Some(if problem.is_empty() { Ok(()) } else { Err(problem) });
        }
        self.health.clone().transpose().map_err(AgentError::Broken)?;
        if let Some(id) = self.abandoned {
            self.collect(id, deadline, &mut io::sink(), &mut io::sink())?;
            self.abandoned = None;
        }
        Ok(())
    }

    pub(crate) fn run(
        &mut self,
        command: &[u8],
        deadline: Option<Instant>,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<ExitStatus, AgentError> {
        self.ready(deadline)?;
        // No command sees this number, so none can print a frame that passes for its status.
        let [a, b, c, d, ..] = RandomState::new().hash_one(command).to_le_bytes();
        let id = u32::from_le_bytes([a, b, c, d]);
        self.send(RUN, id, command, deadline)?;
        self.collect(id, deadline, stdout, stderr).inspect_err(|_| {
            self.abandoned = Some(id);
            let _ = self.send(KILL, id, &[], Some(Instant::now()));
        })
    }

    fn collect(
        &mut self,
        id: u32,
        deadline: Option<Instant>,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<ExitStatus, AgentError> {
        loop {
            let (kind, payload) = self.receive(id, deadline)?;
            match (kind, &payload[..]) {
                (STDOUT, bytes) => stdout.write_all(bytes).map_err(AgentError::Output)?,
                (STDERR, bytes) => stderr.write_all(bytes).map_err(AgentError::Output)?,
                (STATUS, &[a, b, c, d]) => {
                    return Ok(ExitStatus::from_raw(i32::from_le_bytes([a, b, c, d])));
                }
                _ => return Err(self.mark_broken()),
            }
            // Output that never pauses would otherwise never meet the deadline.
            if deadline.is_some_and(|at| at <= Instant::now()) {
                return Err(WaitError::TimedOut.into());
            }
        }
    }

    fn stream(&mut self, deadline: Option<Instant>) -> Result<Arc<Stream>, WaitError> {
        while self.stream.is_none() {
            self.ports.readable.take();
            let greets = |port: &Stream| port.read_through(GREETING, Some(Instant::now()));
            match self.ports.streams.each_ref().map(|port| greets(port)) {
                [Ok(_), _] => self.stream = Some(self.ports.streams[0].clone()),
                [_, Ok(_)] => self.stream = Some(self.ports.streams[1].clone()),
                [Err(WaitError::Closed), _] => return Err(WaitError::Closed),
                _ if deadline.is_some_and(|at| at <= Instant::now()) => {
                    return Err(WaitError::TimedOut);
                }
                _ => _ = EventFlag::wait_for_any([&*self.ports.readable], deadline),
            }
        }
        self.stream.clone().ok_or(WaitError::Closed)
    }

    fn send(
        &mut self,
        kind: u32,
        id: u32,
        payload: &[u8],
        deadline: Option<Instant>,
    ) -> Result<(), AgentError> {
        let header =
            [kind, id, u32::try_from(payload.len()).unwrap_or(u32::MAX)].map(u32::to_le_bytes);
        let frame = [header.as_flattened(), payload].concat();
        // One command is under way at most, so there is room unless the agent does not read.
        if self.stream(deadline)?.write(&frame, deadline)? < frame.len() {
            return Err(self.mark_broken());
        }
        Ok(())
    }

    /// The kind and the payload of the next frame, which must be about command `id`.
    fn receive(
        &mut self,
        id: u32,
        deadline: Option<Instant>,
    ) -> Result<(u32, Vec<u8>), AgentError> {
        self.fill(HEADER, deadline)?;
        let [kind, their_id, length] =
            [0, 1, 2].map(|field| u32::from_le_bytes(self.partial.as_chunks().0[field]));
        if their_id != id || length as usize > LONGEST_FRAME {
            return Err(self.mark_broken());
        }
        self.fill(HEADER + length as usize, deadline)?;
        Ok((kind, std::mem::take(&mut self.partial).split_off(HEADER)))
    }

    fn fill(&mut self, size: usize, deadline: Option<Instant>) -> Result<(), WaitError> {
        let stream = self.stream(deadline)?;
        while self.partial.len() < size {
            self.partial.extend(stream.read(size - self.partial.len(), deadline)?);
        }
        Ok(())
    }

    fn mark_broken(&mut self) -> AgentError {
        let why = "something other than Tandem's agent used the guest's command channel";
        self.health = Some(Err(why.into()));
        AgentError::Broken(why.into())
    }
}

//! A running QEMU, with the tunnel to its agent and the start of its console.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::thread::spawn;
use std::time::Duration;

use nix::sys::signal::Signal;
use tandem_os::Context;
use tandem_spec::Error;

use crate::machine::Machine;
use crate::meeting;
use crate::tunnel::Tunnel;
use crate::wire::TandemBuild;

/// QEMU can miss a timer interrupt, and the emulated host then sleeps until any other comes.
const HEARTBEAT: Duration = Duration::from_secs(1);
const CONSOLE_BYTES: u64 = 4 << 10;

/// Dropping it kills QEMU.
pub(crate) struct QemuProcess {
    process: Child,
    pub(crate) agent: TandemBuild,
    _swap: Option<std::fs::File>,
}

impl QemuProcess {
    /// `on_boot` gets the address at which connections reach the agent, and `on_end` why the host has ended.
    pub(crate) fn start(
        machine: &Machine,
        agent: &TandemBuild,
        on_boot: impl Fn(String) + Send + 'static,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Self, Error> {
        let (mut command, swap) = machine.command()?;
        let address = format!("{:032x}", fastrand::u128(..));
        let start = || {
            let ((ours, theirs), (console, output)) = (UnixStream::pair()?, io::pipe()?);
            command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output);
            // SAFETY: prctl is safe to call between fork and exec.
            unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
            (&ours).write_all(&[agent.path.as_encoded_bytes(), b"\n"].concat())?;
            let (tunnel, callers) = (Tunnel::new(ours.try_clone()?), meeting::listen(&address)?);
            // The command holds QEMU's ends, which must close with it.
            io::Result::Ok(({ command }.spawn()?, ours, console, tunnel, callers))
        };
        let (process, mut port, console, tunnel, callers) = start().context("start QEMU")?;
        let console = spawn(move || read_start(console));
        let opening = tunnel.clone();
        spawn(move || callers.for_each(|caller| _ = opening.open(caller)));
        spawn(move || {
            // Init sends one byte before the agent starts.
            let _ = port.read(&mut [0]);
            let on_ready = || {
                on_boot(address.clone());
                let beating = tunnel.clone();
                spawn(move || {
                    while beating.heartbeat().is_ok() {
                        std::thread::sleep(HEARTBEAT);
                    }
                });
            };
            let error = tunnel.serve(BufReader::new(port), on_ready, drop);
            on_end(match error.kind() {
                io::ErrorKind::InvalidData => format!("the emulated host has failed: {error}"),
                _ => format!(
                    "the emulated host ended before the command did\n{}",
                    console.join().unwrap_or_default()
                ),
            });
        });
        Ok(Self { process, agent: agent.clone(), _swap: swap })
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Reads to the end, and keeps the start: the first message names the cause.
fn read_start(mut console: impl Read) -> String {
    let mut start = Vec::new();
    let _ = console.by_ref().take(CONSOLE_BYTES).read_to_end(&mut start);
    let _ = io::copy(&mut console, &mut io::sink());
    String::from_utf8_lossy(&start).replace(|it: char| it.is_control() && it != '\n', "")
}

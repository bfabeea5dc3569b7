//! Starts two linked guests on Tandem, on the floor or on QEMU.

use std::os::fd::AsRawFd;
use std::process::Command;

use tandem::{Broker, Mode};
use tempfile::TempDir;
use vmm_sys_util::eventfd::EventFd;

use crate::error::Result;
use crate::floor;
use crate::guest::Guest;
use crate::programs::{PROBE, QEMU, QEMU_PC, RAM_MIB, TANDEM, command};

pub const MODES: [Mode; 3] = [Mode::Simple, Mode::Receive, Mode::Both];

#[derive(Clone)]
pub enum Vmm {
    /// A tandem binary, with the options for the process of each side.
    Tandem {
        binary: String,
        options: [String; 2],
    },
    Floor(Mode),
    Qemu,
}

impl Vmm {
    /// This checkout's binary, with the same options on both sides.
    pub fn tandem(options: &str) -> Self {
        Self::tandem_at(TANDEM, options)
    }

    pub fn tandem_at(binary: &str, options: &str) -> Self {
        Self::Tandem { binary: binary.into(), options: [options.into(), options.into()] }
    }

    /// Makes what two guests on this VMM meet through.
    pub fn launcher(&self, kernel: &'static str) -> Result<Launcher> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("link").to_string_lossy().replace(',', ",,");
        let broker =
            matches!(self, Self::Qemu).then(|| Broker::builder(folder.path().join("link")).start());
        // Without close-on-exec, so that the floor's processes inherit them.
        let count = if matches!(self, Self::Floor(_)) { 2 } else { 0 };
        let doorbells = (0..count).map(|_| EventFd::new(0)).collect::<std::io::Result<_>>()?;
        let (vmm, _broker) = (self.clone(), broker.transpose()?);
        Ok(Launcher { vmm, kernel, socket, doorbells, _broker, _folder: folder })
    }

    /// Starts the guest that answers and, once that is ready, the guest that asks. They are returned
    /// with the asking one first.
    pub fn pair(
        &self,
        kernel: &'static str,
        asks: &str,
        answers: &str,
    ) -> Result<(Guest, Guest, Launcher)> {
        let launcher = self.launcher(kernel)?;
        let mut answering = launcher.start(1, answers)?;
        answering.until("pingpong: ready")?;
        Ok((launcher.start(0, asks)?, answering, launcher))
    }

    /// Times round trips between two probes. `path` is added to both command lines.
    pub fn round_trips(&self, iterations: u32, path: &str) -> Result<Vec<u64>> {
        let ping = format!("pingpong=ping pingpong_iterations={iterations} {path}");
        self.pair(PROBE, &ping, &format!("pingpong=echo {path}"))?.0.samples()
    }
}

/// Starts the guest of either side, and owns their socket, broker or eventfds.
pub struct Launcher {
    vmm: Vmm,
    kernel: &'static str,
    socket: String,
    doorbells: Vec<EventFd>,
    _broker: Option<Broker>,
    _folder: TempDir,
}

impl Launcher {
    pub fn start(&self, side: usize, cmdline: &str) -> Result<Guest> {
        Guest::start(self.command(side, cmdline)?)
    }

    pub fn command(&self, side: usize, cmdline: &str) -> Result<Command> {
        let Self { kernel, socket, .. } = self;
        let mut process;
        match &self.vmm {
            Vmm::Tandem { binary, options } => {
                process = command(binary, &format!("--memory {RAM_MIB} {}", options[side]));
                process.args(["--kernel", kernel, "--mbox-peer", socket, "--cmdline", cmdline]);
            }
            Vmm::Floor(mode) => {
                let fds = [side, 1 - side].map(|it| self.doorbells[it].as_raw_fd().to_string());
                process = Command::new(std::env::current_exe()?);
                process.args([floor::COMMAND, kernel, &mode.to_string(), cmdline]).args(fds);
            }
            // An ioeventfd to send and an irqfd to receive are QEMU's quickest way.
            Vmm::Qemu => {
                let device = "ivshmem-doorbell,chardev=link,vectors=1,ioeventfd=on";
                process = command(QEMU, &format!("{QEMU_PC} -device {device} -m {RAM_MIB}"));
                process.args(["-chardev", &format!("socket,id=link,path={socket}")]);
                process.args(["-kernel", kernel, "-append", &format!("{cmdline} pingpong_greet")]);
            }
        }
        Ok(process)
    }
}

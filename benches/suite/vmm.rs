//! Starts two linked guests on Tandem, on the floor or on QEMU.

use std::os::fd::AsRawFd;
use std::process::Command;

use tandem::{Broker, Mode};
use tempfile::TempDir;
use vmm_sys_util::eventfd::EventFd;

use crate::guest::Guest;
use crate::{Result, floor};

pub const TANDEM: &str = env!("CARGO_BIN_EXE_tandem");
pub const QEMU: &str = "qemu-system-x86_64";
pub const PROBE: &str = concat!(env!("OUT_DIR"), "/probe.elf");
pub const WORKLOADS: &str = concat!(env!("OUT_DIR"), "/workloads.elf");
pub const MODES: [Mode; 3] = [Mode::Simple, Mode::Receive, Mode::Both];
pub const RAM_MIB: u64 = 128;

pub fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// `words` is split at spaces.
pub fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command
}

#[derive(Clone)]
pub enum Vmm {
    /// With these options for each of the two processes.
    Tandem([String; 2]),
    Floor(Mode),
    Qemu,
}

impl Vmm {
    pub fn tandem(options: &str) -> Self {
        Self::Tandem([options.into(), options.into()])
    }

    /// Whatever its two guests meet through.
    pub fn court(&self, kernel: &'static str) -> Result<Court> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("link").to_string_lossy().replace(',', ",,");
        let broker =
            matches!(self, Self::Qemu).then(|| Broker::builder(folder.path().join("link")).start());
        // Without close-on-exec, so that the floor's processes inherit them.
        let count = if matches!(self, Self::Floor(_)) { 2 } else { 0 };
        let doorbells = (0..count).map(|_| EventFd::new(0)).collect::<std::io::Result<_>>()?;
        let (vmm, _broker) = (self.clone(), broker.transpose()?);
        Ok(Court { vmm, kernel, socket, doorbells, _broker, _folder: folder })
    }

    /// Starts the guest that answers, and when it is ready the one that asks. Returns that one first.
    pub fn pair(
        &self,
        kernel: &'static str,
        asks: &str,
        answers: &str,
    ) -> Result<(Guest, Guest, Court)> {
        let court = self.court(kernel)?;
        let mut answering = court.start(1, answers)?;
        answering.until("pingpong: ready")?;
        Ok((court.start(0, asks)?, answering, court))
    }

    /// The probe's round trips. `path` is added to both command lines.
    pub fn round_trips(&self, iterations: u32, path: &str) -> Result<Vec<u64>> {
        let ping = format!("pingpong=ping pingpong_iterations={iterations} {path}");
        self.pair(PROBE, &ping, &format!("pingpong=echo {path}"))?.0.samples()
    }
}

pub struct Court {
    vmm: Vmm,
    kernel: &'static str,
    socket: String,
    doorbells: Vec<EventFd>,
    _broker: Option<Broker>,
    _folder: TempDir,
}

impl Court {
    pub fn start(&self, side: usize, cmdline: &str) -> Result<Guest> {
        Guest::start(self.command(side, cmdline)?)
    }

    pub fn command(&self, side: usize, cmdline: &str) -> Result<Command> {
        let Self { kernel, socket, .. } = self;
        let mut process;
        match &self.vmm {
            Vmm::Tandem(options) => {
                process = command(TANDEM, &format!("--memory {RAM_MIB} {}", options[side]));
                process.args(["--kernel", kernel, "--mbox-peer", socket, "--cmdline", cmdline]);
            }
            Vmm::Floor(mode) => {
                let fds = [side, 1 - side].map(|it| self.doorbells[it].as_raw_fd().to_string());
                process = Command::new(std::env::current_exe()?);
                process.args([floor::COMMAND, kernel, &mode.to_string(), cmdline]).args(fds);
            }
            // Its quickest way: no BIOS, an ioeventfd to send and an irqfd to receive.
            Vmm::Qemu => {
                let machine = "-nodefaults -no-user-config -display none -serial stdio -no-reboot \
                    -machine q35,kernel-irqchip=on,sata=off,smbus=off,smm=off -bios qboot.rom -accel kvm -cpu host \
                    -device ivshmem-doorbell,chardev=link,vectors=1,ioeventfd=on";
                process = command(QEMU, &format!("{machine} -m {RAM_MIB}"));
                process.args(["-chardev", &format!("socket,id=link,path={socket}")]);
                process.args(["-kernel", kernel, "-append", cmdline]);
            }
        }
        Ok(process)
    }
}

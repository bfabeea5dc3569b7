//! A pseudo-terminal to start a process on.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::termios::{LocalFlags, Termios, tcgetattr};

use super::process::Output;

pub struct Terminal {
    keyboard: File,
    device: File,
    original: Termios,
    pub screen: Output,
}

impl Terminal {
    pub fn new() -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        for fd in [&pty.master, &pty.slave] {
            fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        let (keyboard, device) = (File::from(pty.master), File::from(pty.slave));
        let screen = Output::collect(keyboard.try_clone().unwrap());
        Self { original: tcgetattr(&device).unwrap(), keyboard, device, screen }
    }

    pub fn attach(&self, command: &mut Command) {
        command.stdin(self.device.try_clone().unwrap()).stdout(self.device.try_clone().unwrap());
    }

    pub fn press(&mut self, keys: impl AsRef<[u8]>) {
        self.keyboard.write_all(keys.as_ref()).unwrap();
    }

    pub fn is_raw(&self) -> bool {
        let cooked = LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG;
        !tcgetattr(&self.device).unwrap().local_flags.intersects(cooked)
    }

    pub fn is_restored(&self) -> bool {
        tcgetattr(&self.device).unwrap() == self.original
    }
}

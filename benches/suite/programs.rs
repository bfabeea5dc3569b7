//! The programs and guests that the benchmarks run, and helpers to run them.

use std::process::{Command, Stdio};

use crate::error::Result;
use crate::results::Section;

pub const TANDEM: &str = env!("CARGO_BIN_EXE_tandem");
pub const QEMU: &str = "qemu-system-x86_64";
/// QEMU's quickest PC, with no BIOS.
pub const QEMU_PC: &str = "-nodefaults -no-user-config -display none -serial stdio -no-reboot \
    -machine q35,kernel-irqchip=on,sata=off,smbus=off,smm=off -bios qboot.rom -accel kvm -cpu host";
pub const PROBE: &str = concat!(env!("OUT_DIR"), "/probe.elf");
pub const WORKLOADS: &str = concat!(env!("OUT_DIR"), "/workloads.elf");
pub const PUPPET: &str = concat!(env!("OUT_DIR"), "/puppet.elf");
/// The RAM that every rival gives its guest.
pub const RAM_MIB: u64 = 128;

/// Whether a rival's program is on the PATH. If it is not, the section gets a note.
pub fn is_installed(section: &mut Section, rival: &str, program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if !is_there {
        section.not_run(rival, format!("{program} is not on the PATH"));
    }
    is_there
}

/// A command whose arguments are `words`, split at spaces.
pub fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command
}

/// A command for one of the checkout's scripts.
pub fn script(name: &str) -> Command {
    let mut command = Command::new(format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR")));
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

/// Runs `command`, which must succeed, and returns its standard output.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{} failed: {}", command.get_program().display(), output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// The bzImage, and the folder of the programs for it. Each is built unless its variable names it.
pub fn linux_files() -> Result<[String; 2]> {
    let path = |name, builder| std::env::var(name).or_else(|_| output_of(&mut script(builder)));
    Ok([path("TANDEM_GUEST", "build-guest")?, path("TANDEM_PROGRAMS", "build-programs")?])
}

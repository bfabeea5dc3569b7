//! How soon a guest runs, and what its VMM takes beside it.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::Result;
use crate::guest::Guest;
use crate::report::Better::Lower;
use crate::report::Section;
use crate::runner::{Runner, linux_files};
use crate::vmm::{PROBE, QEMU, RAM_MIB, TANDEM, Vmm, command, is_on_path};

fn record_since(section: &mut Section, name: &str, start: Instant, end: Instant) {
    section.record(name, "ms", Lower, (end - start).as_secs_f64() * 1000.0);
}

fn record_size(section: &mut Section, name: &str, guest: &Guest) -> Result {
    let [resident, anonymous] = guest.resident_beside(RAM_MIB)?;
    section.record(&format!("{name} resident"), "MiB", Lower, resident).target =
        (name == "Tandem").then_some(3.0);
    section.record(&format!("{name} resident and its own"), "MiB", Lower, anonymous);
    Ok(())
}

/// Those of `rivals` whose program is there.
fn present<T>(
    section: &mut Section,
    rivals: Vec<(&'static str, &str, T)>,
) -> Vec<(&'static str, T)> {
    let keep = |(name, program, rival)| {
        let is_there = program == TANDEM || is_on_path(program);
        if !is_there {
            section.not_run(name, format!("{program} is not on the PATH"));
        }
        is_there.then_some((name, rival))
    };
    rivals.into_iter().filter_map(keep).collect()
}

pub fn probe(runner: &Runner, section: &mut Section) -> Result {
    let rivals =
        present(section, vec![("Tandem", TANDEM, Vmm::tandem("")), ("QEMU", QEMU, Vmm::Qemu)]);
    runner.in_turn([25, 50], &rivals, |(name, vmm)| {
        let court = vmm.court(PROBE)?;
        let started = Instant::now();
        let mut echo = Guest::start_without_fork(court.command(1, "pingpong=echo")?)?;
        let mut ping = Guest::start_without_fork(
            court.command(0, "pingpong=ping pingpong_iterations=1 pingpong_first")?,
        )?;
        let (first_line, answered) =
            (echo.until("pingpong: ready")?, ping.until("pingpong: first")?);
        record_since(section, &format!("{name} to the first line"), started, first_line);
        record_since(section, &format!("{name} to the first round trip"), started, answered);
        record_size(section, name, &echo)
    })?;
    section.ratio(
        "Tandem to the first round trip",
        "QEMU to the first round trip",
        Lower,
        Some(0.1),
    );
    section.ratio("Tandem resident", "QEMU resident", Lower, None);
    Ok(())
}

/// Its first process says that it runs, and stays.
const CMDLINE: &str = "console=ttyS0 quiet rdinit=/bin/sh -- -c \"echo init runs; sleep 1000\"";

fn tandem(kernel: &Path) -> Result<Command> {
    let mut command = command(TANDEM, &format!("--memory {RAM_MIB}"));
    command.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel);
    command.arg("--mbox-peer").arg(kernel.with_file_name("link"));
    Ok(command)
}

fn qemu(kernel: &Path) -> Result<Command> {
    let machine = "-nodefaults -no-user-config -display none -serial stdio -no-reboot \
        -machine microvm,pit=off,pic=off,rtc=off -accel kvm -cpu host";
    let mut command = command(QEMU, &format!("{machine} -m {RAM_MIB}"));
    command.args(["-append", CMDLINE, "-kernel"]).arg(kernel);
    Ok(command)
}

fn firecracker(kernel: &Path) -> Result<Command> {
    let config = serde_json::json!({
        "boot-source": { "kernel_image_path": kernel, "boot_args": CMDLINE },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": RAM_MIB },
    });
    let file = kernel.with_file_name("firecracker.json");
    std::fs::write(&file, config.to_string())?;
    let mut command = command("firecracker", "--no-api --enable-pci --config-file");
    command.arg(file);
    Ok(command)
}

fn cloud_hypervisor(kernel: &Path) -> Result<Command> {
    let options = format!("--cpus boot=1 --memory size={RAM_MIB}M --serial tty --console off");
    let mut command = command("cloud-hypervisor", &options);
    command.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel);
    Ok(command)
}

pub fn linux(runner: &Runner, section: &mut Section) -> Result {
    // All four take vmlinux. A copy in the temporary folder keeps 9p out of the times.
    let (folder, [bzimage, _]) = (tempfile::tempdir()?, linux_files()?);
    let kernel = folder.path().join("vmlinux");
    std::fs::copy(Path::new(&bzimage).with_file_name("vmlinux"), &kernel)?;
    type Launch = fn(&Path) -> Result<Command>;
    let rivals: Vec<(_, _, Launch)> = vec![
        ("Tandem", TANDEM, tandem),
        ("QEMU microvm", QEMU, qemu),
        ("Firecracker", "firecracker", firecracker),
        ("Cloud Hypervisor", "cloud-hypervisor", cloud_hypervisor),
    ];
    let rivals = present(section, rivals);
    let boot = |launch: Launch| {
        let (command, started) = (launch(&kernel)?, Instant::now());
        let mut guest = Guest::start(command)?;
        guest.until("init runs").map(|at| (started, at, guest))
    };
    // An untimed start brings each program into the page cache.
    rivals.iter().take(runner.pick([0, 4, 4])).try_for_each(|rival| boot(rival.1).map(drop))?;
    runner.in_turn([7, 15], &rivals, |&(name, launch)| {
        let (started, reached, guest) = boot(launch)?;
        record_since(section, &format!("{name} to init"), started, reached);
        record_size(section, name, &guest)
    })?;
    for (name, _) in &rivals[1..] {
        let target = (*name == "QEMU microvm").then_some(0.75);
        section.ratio("Tandem to init", &format!("{name} to init"), Lower, target);
    }
    Ok(())
}

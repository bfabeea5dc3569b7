//! How soon a guest runs, and what its VMM takes beside it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::context::{Context, Size};
use crate::error::Result;
use crate::guest::Guest;
use crate::programs::{
    PROBE, QEMU, QEMU_PC, RAM_MIB, TANDEM, WORKLOADS, command, is_installed, linux_files, output_of,
};
use crate::results::Better::Lower;
use crate::results::Section;
use crate::vmm::Vmm;

fn record_since(section: &mut Section, name: &str, start: Instant, end: Instant) {
    section.record(name, "ms", Lower, (end - start).as_secs_f64() * 1000.0);
}

fn record_size(section: &mut Section, name: &str, guest: &Guest) -> Result {
    let [resident, anonymous] = guest.resident_beside(RAM_MIB)?;
    section.record(&format!("{name} resident"), "MiB", Lower, resident);
    section.record(&format!("{name} resident and its own"), "MiB", Lower, anonymous);
    Ok(())
}

/// Adds the ratio of Tandem to the other binary for each of `times`, and for the sizes.
fn record_ratios_to_other(section: &mut Section, times: &[&str]) {
    for what in times.iter().chain(&["resident", "resident and its own"]) {
        section.ratio(&format!("Tandem {what}"), &format!("other {what}"), Lower, Some(1.05));
    }
}

fn rivals_for_probes(context: &Context, section: &mut Section) -> Vec<(&'static str, Vmm)> {
    let mut rivals = vec![("Tandem", Vmm::tandem(""))];
    if is_installed(section, "QEMU", QEMU) {
        rivals.push(("QEMU", Vmm::Qemu));
    }
    // QEMU stands between the two binaries, so that each follows it equally often.
    if let Some(other) = &context.other_tandem {
        rivals.push(("other", Vmm::tandem_at(other, "")));
    }
    rivals
}

pub fn probe(context: &Context, section: &mut Section) -> Result {
    let rivals = rivals_for_probes(context, section);
    context.in_turn([25, 50], &rivals, |(name, vmm)| {
        let launcher = vmm.launcher(PROBE)?;
        let started = Instant::now();
        let mut echo = Guest::start_without_fork(launcher.command(1, "pingpong=echo")?)?;
        let mut ping = Guest::start_without_fork(
            launcher.command(0, "pingpong=ping pingpong_iterations=1 pingpong_first")?,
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
    record_ratios_to_other(section, &["to the first line", "to the first round trip"]);
    Ok(())
}

/// The size of a VMM whose guest is at work. `probe` has the size at its start.
pub fn resident(context: &Context, section: &mut Section) -> Result {
    let rivals = rivals_for_probes(context, section);
    let ping = format!("pingpong=ping pingpong_iterations={}", context.pick([10, 40_000, 40_000]));
    context.in_turn([5, 9], &rivals, |(name, vmm)| {
        let (mut ping, echo, _launcher) = vmm.pair(PROBE, &ping, "pingpong=echo")?;
        ping.until("pingpong: done")?;
        record_size(section, name, &echo)
    })?;
    section.set_target("Tandem resident", 3.0);
    section.ratio("Tandem resident", "QEMU resident", Lower, None);
    record_ratios_to_other(section, &[]);
    Ok(())
}

/// Times each command until its process has ended, which it must do with status 0.
fn time_runs(
    context: &Context,
    section: &mut Section,
    rounds: [u16; 2],
    rivals: &[(&str, &str, Vec<&str>)],
) -> Result {
    context.in_turn(rounds, rivals, |(name, program, arguments)| {
        let started = Instant::now();
        output_of(Command::new(program).args(arguments).stdin(Stdio::null()))?;
        record_since(section, name, started, Instant::now());
        Ok(())
    })
}

pub fn to_exit(context: &Context, section: &mut Section) -> Result {
    let (memory, workload) = (RAM_MIB.to_string(), "workload=nothing");
    let ours = vec!["--memory", &memory, "--kernel", WORKLOADS, "--cmdline", workload];
    let mut rivals = vec![("Tandem", TANDEM, ours.clone())];
    if is_installed(section, "QEMU", QEMU) {
        let guest = ["-m", &memory, "-kernel", WORKLOADS, "-append", workload];
        rivals.push(("QEMU", QEMU, QEMU_PC.split_whitespace().chain(guest).collect()));
    }
    rivals.extend(context.other_tandem.as_deref().map(|other| ("other", other, ours)));
    time_runs(context, section, [25, 100], &rivals)?;
    section.ratio("Tandem", "QEMU", Lower, Some(0.06));
    section.ratio("Tandem", "other", Lower, Some(1.05));
    Ok(())
}

pub fn exec(context: &Context, section: &mut Section) -> Result {
    let [kernel, _] = linux_files()?;
    let rival = |name, more: &[&'static str]| {
        (name, TANDEM, [&["--kernel", &kernel, "--exec", "true"], more].concat())
    };
    let rivals = [
        rival("quiet", &["--cmdline", "quiet"]),
        rival("default", &[]),
        rival("on the console", &["--cmdline", "loglevel=7"]),
    ];
    time_runs(context, section, [7, 15], &rivals[..context.pick([2, 3, 3])])?;
    section.ratio("default", "quiet", Lower, Some(1.05));
    section.ratio("on the console", "quiet", Lower, None);
    Ok(())
}

/// The guest's first process prints a line and then sleeps.
const CMDLINE: &str = "console=ttyS0 quiet rdinit=/bin/sh -- -c \"echo init runs; sleep 1000\"";

fn tandem(program: &str, kernel: &Path) -> Result<Command> {
    let mut command = command(program, &format!("--memory {RAM_MIB}"));
    command.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel);
    command.arg("--mbox-peer").arg(kernel.with_file_name("link"));
    Ok(command)
}

fn qemu(program: &str, kernel: &Path) -> Result<Command> {
    let machine = "-nodefaults -no-user-config -display none -serial stdio -no-reboot \
        -machine microvm,pit=off,pic=off,rtc=off -accel kvm -cpu host";
    let mut command = command(program, &format!("{machine} -m {RAM_MIB}"));
    command.args(["-append", CMDLINE, "-kernel"]).arg(kernel);
    Ok(command)
}

fn firecracker(program: &str, kernel: &Path) -> Result<Command> {
    let config = serde_json::json!({
        "boot-source": { "kernel_image_path": kernel, "boot_args": CMDLINE },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": RAM_MIB },
    });
    let file = kernel.with_file_name("firecracker.json");
    std::fs::write(&file, config.to_string())?;
    let mut command = command(program, "--no-api --enable-pci --config-file");
    command.arg(file);
    Ok(command)
}

fn cloud_hypervisor(program: &str, kernel: &Path) -> Result<Command> {
    let options = format!("--cpus boot=1 --memory size={RAM_MIB}M --serial tty --console off");
    let mut command = command(program, &options);
    command.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel);
    Ok(command)
}

pub fn linux(context: &Context, section: &mut Section) -> Result {
    // Every rival takes vmlinux. A copy in the temporary folder keeps 9p out of the times.
    let (folder, [bzimage, _]) = (tempfile::tempdir()?, linux_files()?);
    let kernel = folder.path().join("vmlinux");
    std::fs::copy(Path::new(&bzimage).with_file_name("vmlinux"), &kernel)?;
    type Launch = fn(&str, &Path) -> Result<Command>;
    let mut other_vmms: Vec<(_, _, Launch)> = vec![
        ("QEMU microvm", QEMU, qemu),
        ("Firecracker", "firecracker", firecracker),
        ("Cloud Hypervisor", "cloud-hypervisor", cloud_hypervisor),
    ];
    other_vmms.retain(|(name, program, _)| is_installed(section, name, program));
    let mut rivals: Vec<(_, _, Launch)> = vec![("Tandem", TANDEM, tandem)];
    rivals.extend(&other_vmms);
    if let Some(other) = &context.other_tandem {
        rivals.push(("other", other, tandem));
    }
    let boot = |program: &str, launch: Launch| {
        let (command, started) = (launch(program, &kernel)?, Instant::now());
        let mut guest = Guest::start(command)?;
        guest.until("init runs").map(|at| (started, at, guest))
    };
    // An untimed start brings each program into the page cache.
    if context.size != Size::Smoke {
        for &(_, program, launch) in &rivals {
            boot(program, launch)?;
        }
    }
    context.in_turn([7, 15], &rivals, |&(name, program, launch)| {
        let (started, reached, guest) = boot(program, launch)?;
        record_since(section, &format!("{name} to init"), started, reached);
        record_size(section, name, &guest)
    })?;
    for (name, ..) in other_vmms {
        let target = (name == "QEMU microvm").then_some(0.6);
        section.ratio("Tandem to init", &format!("{name} to init"), Lower, target);
    }
    record_ratios_to_other(section, &["to init"]);
    Ok(())
}

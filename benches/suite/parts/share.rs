//! A shared folder beside QEMU's 9p. Both guests are our Linux, and mount it with the same options.
//! QEMU's has Linux's own transport, as a user's would. A further rival gives it ours, to compare the servers alone.

use std::path::Path;
use std::process::Command;

use crate::context::{Context, Size};
use crate::error::Result;
use crate::guest::{Guest, TIMEOUT};
use crate::programs::{QEMU, QEMU_PC, TANDEM, command, is_installed, linux_files};
use crate::results::Better::{Higher, Lower};
use crate::results::Section;

const WITH_OUR_TRANSPORT: &str = "QEMU with our transport";

fn tandem(program: &str, kernel: &str, folder: &Path, cmdline: &str) -> Command {
    let mut command = command(program, "--kernel");
    command.args([kernel, "--cmdline", cmdline, "--share", &format!("{}:/mnt", folder.display())]);
    command
}

fn qemu(program: &str, kernel: &str, folder: &Path, cmdline: &str) -> Command {
    qemu_with_our_modules(program, kernel, folder, &format!("tandem_modules= {cmdline}"))
}

fn qemu_with_our_modules(program: &str, kernel: &str, folder: &Path, cmdline: &str) -> Command {
    let device = "-m 256 -device virtio-9p-pci,fsdev=share,mount_tag=0:rw:/mnt -fsdev";
    let mut command = command(program, &format!("{QEMU_PC} {device}"));
    command.arg(format!("local,id=share,security_model=none,path={}", folder.display()));
    command.args([
        "-kernel",
        kernel,
        "-append",
        &format!("console=ttyS0 tandem_shares=1 {cmdline}"),
    ]);
    command
}

pub fn beside_qemu(context: &Context, section: &mut Section) -> Result {
    let (mebibytes, files) = (context.pick([1, 16, 64]), context.pick([10, 300, 10_000]));
    let jobs = [
        ("write", format!("dd if=/dev/zero of=large bs=1M count={mebibytes}")),
        ("read", "dd if=large of=/dev/null bs=1M".into()),
        ("small files", "tar cf /tmp/all.tar small".into()),
    ];
    let script =
        jobs.each_ref().map(|(name, job)| format!("{job} || exit; echo done: {name};")).concat();
    let cmdline = format!("quiet -- sh -c \"echo ready; {script} sleep 1000\"");

    let (folder, [kernel, _]) = (tempfile::tempdir()?, linux_files()?);
    let small = folder.path().join("small");
    std::fs::create_dir(&small)?;
    (0..files)
        .try_for_each(|number: u32| std::fs::write(small.join(number.to_string()), [0; 100]))?;

    // QEMU takes minutes for 10,000 files in the emulated host.
    let patience = TIMEOUT * context.pick([1, 1, 10]);
    type Launch = fn(&str, &str, &Path, &str) -> Command;
    let mut rivals: Vec<(_, _, Launch)> = vec![("Tandem", TANDEM, tandem)];
    if is_installed(section, "QEMU", QEMU) {
        rivals.push(("QEMU", QEMU, qemu));
        if context.size == Size::Usual {
            rivals.push((WITH_OUR_TRANSPORT, QEMU, qemu_with_our_modules));
        }
    }
    rivals.extend(context.other_tandem.as_deref().map(|other| ("other", other, tandem as Launch)));
    context.in_turn([3, 3], &rivals, |&(rival, program, launch)| {
        let mut guest = Guest::start(launch(program, &kernel, folder.path(), &cmdline))?;
        let mut last = guest.until("ready")?;
        for (job, _) in &jobs {
            let since = std::mem::replace(
                &mut last,
                guest.until_within(&format!("done: {job}"), patience)?,
            );
            section.record(
                &format!("{rival} {job}"),
                "ms",
                Lower,
                (last - since).as_secs_f64() * 1000.0,
            );
        }
        Ok(std::fs::remove_file(folder.path().join("large"))?)
    })?;
    for (job, _) in jobs {
        let ours = format!("Tandem {job}");
        section.ratio(&format!("QEMU {job}"), &ours, Higher, Some(5.0));
        section.ratio(&format!("{WITH_OUR_TRANSPORT} {job}"), &ours, Higher, None);
        section.ratio(&ours, &format!("other {job}"), Lower, Some(1.05));
    }
    Ok(())
}

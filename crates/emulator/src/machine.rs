//! The emulated machine: its kernel, and QEMU's command line.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};
use tandem_linux::distribution::InstalledKernel;
use tandem_linux::{BuildContext, KernelBuild};
use tandem_os::Context;
use tandem_spec::{Error, values};

use crate::qemu::Qemu;
use crate::wire::failure;

const SCRIPTS: [(&str, &str); 2] =
    [("init", include_str!("init")), ("finish", include_str!("finish"))];
const MODULES: [&str; 7] =
    ["virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "kvm_amd"];

#[derive(Serialize, Deserialize)]
pub(crate) struct Machine {
    qemu: Qemu,
    kernel: OsString,
    initramfs: OsString,
    memory: u64,
    /// The reads a second of its swap disk, if it has one; 0 is no limit.
    swap_reads: Option<u64>,
    /// Whether it serves several of Tandem's own commands, and not any one command.
    is_shared: bool,
}

fn variable<T>(name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, Error> {
    let value = std::env::var(name).ok().filter(|it| !it.is_empty());
    value.map(|it| parse(&it).map_err(|why| Error::config(why).about(name))).transpose()
}

impl Machine {
    /// Fetches or builds what it boots from, unless the cache has that.
    pub(crate) fn prepare(
        context: &BuildContext,
        qemu: Qemu,
        is_shared: bool,
    ) -> Result<Self, Error> {
        let memory = variable("TANDEM_HOST_MEMORY", values::memory_size)?.unwrap_or(4 << 30);
        let swap_reads = variable("TANDEM_HOST_SWAP", |it| {
            it.trim().parse().map_err(|_| format!("{it:?} is not a number of reads a second"))
        })?;
        let kernel = kernel(context)?;
        let installed = InstalledKernel::at(&kernel).ok_or_else(|| {
            failure(format!(
                "the emulated host's kernel {} is no bzImage that can be read",
                kernel.display()
            ))
        })?;
        let initramfs = installed.host_initramfs(context, &SCRIPTS, &MODULES)?.into();
        let kernel = std::path::absolute(kernel).context("find the kernel")?.into();
        Ok(Self { qemu, kernel, initramfs, memory, swap_reads, is_shared })
    }

    /// QEMU takes the tunnel as its standard input, and writes the console to its standard output.
    /// The file is the swap disk, which has no name and must be kept open.
    pub(crate) fn command(&self) -> Result<(Command, Option<File>), Error> {
        let mut qemu = self.qemu.command();
        // One CPU: with two, QEMU runs stale code after the kernel patches itself, which KVM makes it
        // do for each VM. No XSAVE: QEMU 7.2 does not trap a nested guest's XSETBV, and Linux warns.
        // No fast strings: QEMU moves those byte by byte, and Linux would clear each page with them.
        // Family 6: on QEMU's own 15, Linux searches all 256 PCI buses for a GART, twice, which takes
        // a nested guest 15 seconds.
        let fixed = "-nodefaults -no-user-config -display none -no-reboot -machine q35 \
            -accel tcg,thread=multi -cpu max,family=6,-la57,-xsave,-erms,-fsrm -smp 1 \
            -serial file:/dev/stdout -device virtio-serial-pci,ioeventfd=off -chardev socket,id=tunnel,fd=0 \
            -device virtserialport,chardev=tunnel,nr=1";
        qemu.args(fixed.split_whitespace()).args(["-m", &format!("{}M", self.memory >> 20)]);
        qemu.arg("-kernel").arg(&self.kernel).arg("-initrd").arg(&self.initramfs);
        let role = if self.is_shared { " shared=yes" } else { "" };
        qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 mitigations=off{role}")]);
        for tag in ["host"].into_iter().chain(self.is_shared.then_some("cached")) {
            qemu.args([
                "-virtfs",
                &format!("local,path=/,mount_tag={tag},security_model=none,multidevs=remap"),
            ]);
        }
        let Some(reads) = self.swap_reads else { return Ok((qemu, None)) };
        let disk = tempfile::tempfile().and_then(|it| it.set_len(1 << 30).map(|()| it));
        let disk = disk.context("make the swap disk")?;
        let file = format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd());
        qemu.args([
            "-drive",
            &format!("file={file},format=raw,if=virtio,cache=unsafe,throttling.iops-read={reads}"),
        ]);
        Ok((qemu, Some(disk)))
    }
}

fn kernel(context: &BuildContext) -> Result<PathBuf, Error> {
    if let Some(named) = std::env::var_os("TANDEM_HOST_KERNEL").filter(|it| !it.is_empty()) {
        return Ok(named.into());
    }
    let own = KernelBuild { is_host: true, ..KernelBuild::default() };
    if !own.is_cached(context)?
        && let Some(package) =
            context.package("linux-amd64", &["linux-image-6.12-amd64", "linux-image-amd64"])?
    {
        let mut files = package.join("boot").read_dir().into_iter().flatten().flatten();
        let image = files.find(|it| it.file_name().as_encoded_bytes().starts_with(b"vmlinuz-"));
        return image
            .map(|it| it.path())
            .ok_or_else(|| failure(format!("{} has no kernel", package.display())));
    }
    own.build(context)
}

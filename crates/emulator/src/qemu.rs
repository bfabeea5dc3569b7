//! Chooses the QEMU that runs the emulated host.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};
use tandem_linux::BuildContext;
use tandem_linux::tools::{self, Tool};
use tandem_spec::Error;

use crate::wire::failure;

const NAME: &str = "qemu-system-x86_64";
/// Debian 12's own QEMU 7.2 gives a nested guest no debug registers. That of its backports does.
const OLD_RELEASE: (&str, &str) = ("bookworm", "QEMU emulator version 7.");
const BACKPORTS: [&str; 3] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data"];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Qemu {
    program: OsString,
    /// Where it finds its firmware, if it is not installed.
    firmware: Vec<OsString>,
}

impl Qemu {
    /// The one that the user has named, or else that on the PATH. With `for_gdb`, a newer one takes
    /// the place of that where one is to be had.
    pub(crate) fn choose(context: &BuildContext, for_gdb: bool) -> Result<Self, Error> {
        if let Some(program) = std::env::var_os("TANDEM_HOST_QEMU").filter(|it| !it.is_empty()) {
            let named = Self { program, firmware: Vec::new() };
            return named.version().map(|_| named).map_err(|it| it.about("TANDEM_HOST_QEMU"));
        }
        tools::require("start the emulated host", [Tool::in_packages(NAME, [BACKPORTS[0]; 3])])?;
        let installed = Self { program: NAME.into(), firmware: Vec::new() };
        if !for_gdb || !installed.version()?.starts_with(OLD_RELEASE.1) {
            return Ok(installed);
        }
        let newer = context.backports("qemu", OLD_RELEASE.0, &BACKPORTS).and_then(|folder| {
            let newer = folder.map(Self::unpacked_in);
            // It runs with the libraries of the installed one, which may not be all that it needs.
            newer.map(|it| it.version().map(|_| it)).transpose()
        });
        newer.map(|it| it.unwrap_or(installed.clone())).or_else(|error| {
            context.progress().check_cancelled()?;
            context.progress().step(&format!("going on without debug registers: {error}"));
            Ok(installed)
        })
    }

    fn unpacked_in(root: PathBuf) -> Self {
        let firmware = vec![root.join("usr/share/qemu").into(), "/usr/share/seabios".into()];
        Self { program: root.join("usr/bin").join(NAME).into(), firmware }
    }

    fn version(&self) -> Result<String, Error> {
        let cannot = |why: String| failure(format!("cannot run {:?}: {why}", self.program));
        let output =
            self.command().arg("--version").output().map_err(|it| cannot(it.to_string()))?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(cannot(text(&output.stderr)))
        }
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        for folder in &self.firmware {
            command.arg("-L").arg(folder);
        }
        command
    }
}

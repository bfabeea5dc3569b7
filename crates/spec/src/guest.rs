//! One guest. A field's comment is the help text of its option, and its name is its key in the
//! system file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::error::Error;
use crate::fault::FaultRules;
use crate::finding::FindingRules;
use crate::gdb::GdbSpec;
use crate::link::SocketLinks;
use crate::mode::Mode;
use crate::remoteproc::RemoteprocSpec;
use crate::share::ShareSpec;
use crate::size::Size;
use crate::tuning::TuningRequest;
use crate::values::{self, de};
use crate::variable::Variable;

const MAX_CPUS: u32 = 64;
const MIN_MEMORY: u64 = 2 << 20;
const MAX_MEMORY: u64 = 512 << 30;
const MAX_SHARES: usize = 8;

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct GuestSpec {
    /// The kernel: a bzImage, an ELF file or a Multiboot 1 image [default: Tandem's own Linux]
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub kernel: Option<PathBuf>,
    /// An initrd, laid over the kernel's built-in initramfs; for Multiboot, the modules
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub initrd: Option<PathBuf>,
    /// Added to the kernel's default command line
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT", allow_hyphen_values = true))]
    #[serde(deserialize_with = "de::list")]
    pub cmdline: Vec<OsString>,
    /// The guest's RAM, such as 512M or 2G; a bare number is MiB [default: 256M]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = values::memory_size))]
    #[serde(deserialize_with = "de::memory_size")]
    pub memory: Option<u64>,
    /// The number of vCPUs, 1 to 64 [default: 1]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N"))]
    #[serde(deserialize_with = "de::number")]
    pub cpus: Option<u32>,
    /// The way that interrupts take on a link: simple, receive or both [default: both]
    #[cfg_attr(feature = "clap", arg(long, value_name = "M"))]
    #[serde(deserialize_with = "de::parsed")]
    pub mode: Option<Mode>,
    /// Run this shell command in the guest, pass its output on, and exit with its status
    #[cfg_attr(feature = "clap", arg(long, value_name = "COMMAND", allow_hyphen_values = true))]
    #[serde(deserialize_with = "de::text")]
    pub exec: Option<OsString>,
    /// Set a variable for that command; without a value, to the host's; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME[=VALUE]"))]
    #[serde(deserialize_with = "de::list")]
    pub env: Vec<Variable>,
    /// Pass standard input on to that command
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub stdin: bool,
    /// Run among the programs in DIR, such as /; the guest's changes there are thrown away
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIR"))]
    pub rootfs: Option<PathBuf>,
    /// Mount a host folder in the guest, by default at the same path; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIR[:MOUNT][:ro]"))]
    #[serde(deserialize_with = "de::list")]
    pub share: Vec<ShareSpec>,
    /// Add a remote processor, which Linux loads with FIRMWARE and starts; may be repeated
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "FIRMWARE[,memory=SIZE][,mode=M][,gdb=SOCKET|PORT]")
    )]
    #[serde(deserialize_with = "de::list")]
    pub remoteproc: Vec<RemoteprocSpec>,
    /// What a reset does: end the guest, or boot it again on the same links [default: end]
    #[cfg_attr(feature = "clap", arg(long, value_name = "end|restart"))]
    #[serde(deserialize_with = "de::parsed")]
    pub on_reset: Option<OnReset>,
    /// With --exec: end with status 123 if the guest cannot take commands after this time. Also limits a strict run's wait to check a quiet kernel [default: 60s]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = values::duration))]
    #[serde(deserialize_with = "de::duration")]
    pub boot_timeout: Option<Duration>,
    /// With --exec: show the console on standard error, not only after a crash
    #[cfg_attr(feature = "clap", arg(long, short))]
    #[serde(deserialize_with = "de::flag")]
    pub verbose: bool,
    /// Wait for gdb before the first instruction, at this UNIX socket or this port of 127.0.0.1
    #[cfg_attr(feature = "clap", arg(long, value_name = "SOCKET|PORT"))]
    #[serde(deserialize_with = "de::parsed")]
    pub gdb: Option<GdbSpec>,
    /// Leave the other guests running while gdb stops this one
    #[cfg_attr(feature = "clap", arg(long))]
    #[serde(deserialize_with = "de::flag")]
    pub gdb_alone: bool,
    /// At a crash or a timeout, write the guest's memory and registers to FILE, for gdb
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub core: Option<PathBuf>,
    /// What makes the guest pass or fail.
    #[cfg_attr(feature = "clap", command(flatten))]
    #[serde(skip)]
    pub expectations: Expectations,
    #[cfg_attr(feature = "clap", command(flatten))]
    #[serde(skip)]
    pub finding_rules: FindingRules,
    #[cfg_attr(feature = "clap", command(flatten))]
    #[serde(skip)]
    pub fault_rules: FaultRules,

    // Each command decides for itself whether it offers the next three, and how.
    /// A deadline for this guest alone, counted from its start.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(deserialize_with = "de::duration")]
    pub timeout: Option<Duration>,
    /// Its links to other processes.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub sockets: SocketLinks,
    /// How it is to be tuned.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub tuning: TuningRequest,

    // Only the library sets the rest.
    /// The folder from which the paths in `initrd` count. It cannot be put into that text, where a
    /// space or a comma has a meaning.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub initrd_folder: PathBuf,
    /// Leave a Linux guest without its agent, unless there is an `exec`.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub no_agent: bool,
    /// Keep Linux's boot off the console, and read it from the guest's RAM if the guest fails.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub quiet_boot: bool,
    /// Make the guest wait for the console's reader.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub lossless_console: bool,
    /// The same for the consoles of its remote processors.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub lossless_remotes: bool,
    /// Confine the guest's threads, whether or not the process is confined.
    #[cfg_attr(feature = "clap", arg(skip))]
    #[serde(skip)]
    pub sandbox: bool,
}

impl GuestSpec {
    /// The RAM in bytes.
    pub fn memory_bytes(&self) -> u64 {
        self.memory.unwrap_or(256 << 20)
    }

    /// The number of vCPUs.
    pub fn cpu_count(&self) -> u32 {
        self.cpus.unwrap_or(1)
    }

    /// How long the guest may run before it can take its command.
    pub fn boot_limit(&self) -> Duration {
        self.boot_timeout.unwrap_or(Duration::from_secs(60))
    }

    /// Whether a Linux guest gets the agent that runs commands and watches its kernel.
    pub fn wants_agent(&self) -> bool {
        !self.no_agent || self.exec.is_some()
    }

    /// Whether a system waits for this guest to pass. The other guests only serve.
    pub fn is_judged(&self) -> bool {
        self.exec.is_some() || self.expectations.can_pass()
    }

    /// Where the guest and its remote processors wait for gdb.
    pub fn gdb_stubs(&self) -> impl Iterator<Item = &GdbSpec> {
        self.gdb.iter().chain(self.remoteproc.iter().flat_map(|it| &it.gdb))
    }

    /// The same, to be changed.
    pub fn gdb_stubs_mut(&mut self) -> impl Iterator<Item = &mut GdbSpec> {
        self.gdb.iter_mut().chain(self.remoteproc.iter_mut().flat_map(|it| &mut it.gdb))
    }

    /// Refuses a value that is past its limit, and names its key.
    pub fn check(&self) -> Result<(), (&'static str, Error)> {
        let (cpus, memory, shares) = (self.cpu_count(), self.memory_bytes(), self.share.len());
        let mut patterns = self.finding_rules.allow.iter().filter_map(|it| it.pattern.as_deref());
        let (key, why) = if !(1..=MAX_CPUS).contains(&cpus) {
            ("cpus", format!("a guest has 1 to {MAX_CPUS} vCPUs, not {cpus}"))
        } else if !(MIN_MEMORY..=MAX_MEMORY).contains(&memory) || !memory.is_multiple_of(4096) {
            let [least, most, asked] = [MIN_MEMORY, MAX_MEMORY, memory].map(Size);
            ("memory", format!("guest memory is {least} to {most} in pages of 4 KiB, not {asked}"))
        } else if shares > MAX_SHARES {
            ("share", format!("a guest has at most {MAX_SHARES} shares, not {shares}"))
        } else if let Some(why) = self.remoteproc.iter().find_map(|it| it.check().err()) {
            ("remoteproc", why)
        } else if self.stdin && self.exec.is_none() {
            ("stdin", "`stdin` is for a command's input, and this guest has no `exec`".into())
        } else if let Some(why) = self.env.iter().find_map(|it| it.check().err()) {
            ("env", why)
        } else if let Some(why) = patterns.find_map(|pattern| values::regex(pattern).err()) {
            ("allow", why)
        } else {
            return Ok(());
        };
        Err((key, Error::config(why)))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default)]
#[expect(missing_docs, reason = "clap would print it as the description of a command")]
pub struct Expectations {
    /// Pass when a line of output matches, and fail with 122 at an end without one; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "REGEX", allow_hyphen_values = true))]
    #[cfg_attr(feature = "clap", arg(value_parser = values::pattern))]
    #[serde(deserialize_with = "de::patterns")]
    pub expect: Vec<String>,
    /// Fail with 122 when a line of output matches; may be repeated
    #[cfg_attr(feature = "clap", arg(long, value_name = "REGEX", allow_hyphen_values = true))]
    #[cfg_attr(feature = "clap", arg(value_parser = values::pattern))]
    #[serde(deserialize_with = "de::patterns")]
    pub fail_on: Vec<String>,
    /// Pass at an end with status N, and fail with 122 at a clean end with another
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = values::exit_status))]
    #[serde(deserialize_with = "de::exit_status")]
    pub expect_status: Option<u8>,
}

impl Expectations {
    /// Whether these say when to pass, and not only when to fail.
    pub fn can_pass(&self) -> bool {
        !self.expect.is_empty() || self.expect_status.is_some()
    }
}

/// What happens when a guest asks for a reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnReset {
    /// The guest ends.
    #[default]
    End,
    /// The guest boots again in the same process, on the same links.
    Restart,
}

impl FromStr for OnReset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::choice(text, &[("end", Self::End), ("restart", Self::Restart)])
    }
}

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use tandem::{Mode, Share};

use crate::guest_options::GuestOptions;
use crate::supervision::RunOptions;
use crate::tuning::TuningOptions;
use crate::values;

/// [`GuestOptions`] once more, with a side's prefix on each.
macro_rules! side_options {
    ($name:ident, $side:literal) => {
        #[derive(Args, Clone)]
        #[command(next_help_heading = concat!("For guest ", $side, " alone"))]
        struct $name {
            #[arg(id = concat!($side, "-kernel"), long, value_name = "FILE", required_unless_present = "kernel")]
            kernel: Option<PathBuf>,
            #[arg(id = concat!($side, "-initrd"), long, value_name = "FILE")]
            initrd: Option<PathBuf>,
            #[arg(id = concat!($side, "-cmdline"), long, value_name = "TEXT", allow_hyphen_values = true)]
            cmdline: Vec<OsString>,
            #[arg(id = concat!($side, "-memory"), long, value_name = "SIZE", value_parser = values::memory_size)]
            memory: Option<u64>,
            #[arg(id = concat!($side, "-cpus"), long, value_name = "N")]
            cpus: Option<u32>,
            #[arg(id = concat!($side, "-mode"), long, value_name = "M")]
            mode: Option<Mode>,
            #[arg(id = concat!($side, "-exec"), long, value_name = "COMMAND", allow_hyphen_values = true)]
            exec: Option<OsString>,
            #[arg(id = concat!($side, "-share"), long, value_name = "DIR[:MOUNT][:ro]", value_parser = values::share)]
            share: Vec<Share>,
        }

        impl From<$name> for GuestOptions {
            fn from($name { kernel, initrd, cmdline, memory, cpus, mode, exec, share }: $name) -> Self {
                Self { kernel, initrd, cmdline, memory, cpus, mode, exec, share }
            }
        }
    };
}

side_options!(SideA, "a");
side_options!(SideB, "b");

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    common: GuestOptions,
    #[command(flatten)]
    pub run: RunOptions,
    /// Write the two consoles to a.log and b.log in DIR
    #[arg(long, value_name = "DIR")]
    pub log_dir: Option<PathBuf>,
    /// Write a JUnit XML report with a test case for each guest
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    a: SideA,
    #[command(flatten)]
    b: SideB,
    #[command(flatten)]
    pub tuning: TuningOptions,
}

impl Options {
    pub fn guests(&self) -> [GuestOptions; 2] {
        [self.a.clone().into(), self.b.clone().into()]
            .map(|side: GuestOptions| side.over(self.common.clone()))
    }
}

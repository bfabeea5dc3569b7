//! `tandem guest`: Tandem's own Linux, modules for it, and the cache.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use tandem_linux::{BuildContext, Cache, Compression, KernelBuild};
use tandem_spec::status;

use crate::progress::cancellable;
use crate::status::CommandResult;
use crate::stdio;

#[derive(Subcommand)]
pub enum Action {
    /// Build the Linux guest unless the cache has it, and print the path of its bzImage
    Build(KernelOptions),
    /// Build the modules in DIR for that guest, and print their paths
    Module {
        /// A folder with a Kbuild file
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[command(flatten)]
        kernel: KernelOptions,
    },
    /// Show what the cache holds
    List,
    /// Remove entries of the cache; they are made again when needed
    Clean {
        /// Those to remove, as `list` names them [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct KernelOptions {
    /// With KASAN, UBSAN, lockdep, kmemleak, KUnit and debug information
    #[arg(long)]
    debug: bool,
    /// A clean source tree of your own, in place of Linux 6.12
    #[arg(long, value_name = "DIR")]
    tree: Option<PathBuf>,
    /// More kernel settings, which win over Tandem's; may be repeated
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// The bzImage's compression [default: lz4, which boots soonest]
    #[arg(long, value_name = "gzip|xz|lz4|zstd")]
    compress: Option<Compression>,
}

impl From<KernelOptions> for KernelBuild {
    fn from(KernelOptions { debug, tree, config, compress }: KernelOptions) -> Self {
        let compression = compress.unwrap_or_default();
        Self { is_debug: debug, is_host: false, tree, fragments: config, compression }
    }
}

pub fn main(action: Action) -> CommandResult {
    match action {
        Action::Build(kernel) => cancellable(|waiting| {
            print_paths(&[KernelBuild::from(kernel).build(&BuildContext::new(waiting)?)?])
        }),
        Action::Module { folder, kernel } => cancellable(|waiting| {
            let (modules, warnings) =
                KernelBuild::from(kernel).build_modules(&BuildContext::new(waiting)?, &folder)?;
            stdio::write_errors(warnings);
            print_paths(&modules)
        }),
        Action::List => list(&Cache::of_user()?),
        Action::Clean { names } => clean(&Cache::of_user()?, &names),
    }
}

fn print_paths(paths: &[PathBuf]) -> CommandResult {
    for path in paths {
        io::stdout().write_all(&[path.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    }
    Ok(status::SUCCESS)
}

fn list(cache: &Cache) -> CommandResult {
    let entries = cache.entries();
    let mut text = String::new();
    for entry in &entries {
        let (size, about) =
            (HumanBytes(entry.bytes).to_string(), entry.about.replace(char::is_control, " "));
        text += &format!("{:<28}{size:>11}  {about}\n", entry.name);
    }
    let total = HumanBytes(entries.iter().map(|it| it.bytes).sum());
    writeln!(io::stdout(), "{text}{total} in {}", cache.path().display())?;
    Ok(status::SUCCESS)
}

fn clean(cache: &Cache, names: &[String]) -> CommandResult {
    let mut entries = cache.entries();
    if let Some(name) = names.iter().find(|&name| entries.iter().all(|it| it.name != *name)) {
        return Err(
            format!("the cache has no entry {name:?}; `tandem guest list` shows them").into()
        );
    }
    entries.retain(|it| names.is_empty() || names.contains(&it.name));
    cache.remove(&entries)?;
    writeln!(io::stdout(), "freed {}", HumanBytes(entries.iter().map(|it| it.bytes).sum()))?;
    Ok(status::SUCCESS)
}

//! The `tandem` command: a thin client of the library.

mod doctor;
mod guest_options;
mod pingpong;
mod run;
mod signals;
mod status;
mod stdio;
mod terminal;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  tandem pingpong                                  measure this host's round trips
  tandem --kernel bzImage                          a shell in a guest; Ctrl-A x quits
  tandem --kernel bzImage --mbox-peer mbox.sock    in two terminals: two linked guests

Exit status: 0 power-off or reset, 2 wrong usage, 123 the guest crashed, 124 timeout,
125 Tandem or the host failed, 128+n ended by signal n.";

/// Boots guests on KVM and links them through a PCI mailbox
#[derive(Parser)]
#[command(name = "tandem", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Measure round trips between two VMM processes, in each mode
    Pingpong(pingpong::Options),
    /// Say what this host can run
    Doctor,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match cli.command {
        None => run::main(cli.run),
        Some(Command::Pingpong(options)) => pingpong::main(&options),
        Some(Command::Doctor) => doctor::main(),
    };
    ExitCode::from(result.unwrap_or_else(|failure| {
        stdio::say(&failure.to_string());
        status::FAILED
    }))
}

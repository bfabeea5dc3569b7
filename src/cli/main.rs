//! The `tandem` command: a thin client of the library.

// A module imports only from those that are listed after it.
mod broker;
mod ctl;
mod doctor;
mod guest;
mod linux;
mod new;
mod pair;
mod peer;
mod pingpong;
mod qemu_options;
mod run;
mod trace;
mod with_kvm;

mod session;

mod emulation;

mod control_socket;
mod limits;
mod progress;
mod request;
mod sandbox;
mod signals;
mod status;
mod stdio;
mod terminal;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tandem_spec::status::SUCCESS;

const EXAMPLES: &str = "\
Examples:
  A shell in Tandem's own Linux, with this folder; Ctrl-A x quits:
    tandem --share .
  In two terminals, two linked guests:
    tandem --mbox-peer mbox.sock
  Build the module in this folder, and test it:
    tandem guest module .
    tandem --share . --exec 'insmod my.ko && ./test.sh' --timeout 2m
  Judge firmware by its console:
    tandem --kernel firmware.elf --expect 'self-test passed' --fail-on FATAL --timeout 10

Exit status: 0 power-off or reset, the command's with --exec, 2 wrong usage, 122 not what was
expected, 123 the guest crashed, 124 timeout, 125 Tandem or the host failed, 128+n ended by signal n.";

const RUN_EXAMPLES: &str = "\
A system file:
  version = 1
  timeout = \"2m\"

  [guest.host]        # a guest's keys are the options of `tandem`
  exec = \"./run-tests\"
  share = [\".\"]

  [guest.mcu]
  kernel = \"firmware.elf\"
  on_reset = \"restart\"

  [link.control]      # or with kind = \"ivshmem\"
  guests = [\"host\", \"mcu\"]";

const PAIR_EXAMPLES: &str = "\
Examples:
  tandem pair --a-exec 'echo run > /proc/mbox_pp/control'
  tandem pair --share . --a-exec ./server --b-exec ./client --junit report.xml";

const PEER_EXAMPLES: &str = "\
Examples:
  tandem peer mbox.sock echo
  tandem peer mbox.sock send 3 0xcafe --reply --timeout 10
  tandem peer mbox.sock watch --ack
  tandem peer ivshmem.sock --ivshmem send 0 --to 1";

const CTL_EXAMPLES: &str = "\
Examples:
  tandem ctl ctl.sock vectors
  tandem ctl ctl.sock inject 3 --word 0xcafe
  tandem ctl ctl.sock restart --guest mcu
  echo '{\"command\": \"pause\"}' | tandem ctl ctl.sock";

/// Boots guests on KVM and links them through a PCI mailbox
#[derive(Parser)]
#[command(name = "tandem", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    guest: guest::Options,
}

// Deferred, so that a run does not spend its start on building the options of other commands.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run the system of guests, links and processes that a file describes
    #[command(after_help = RUN_EXAMPLES)]
    Run(run::Options),
    /// Write a small project that passes `make test` at once
    New(new::Options),
    /// Build Tandem's own Linux and modules for it; show and free the cache
    #[command(subcommand)]
    Guest(linux::Action),
    /// Run any command on a KVM that can boot Linux: this machine's, or else an emulated host's
    #[command(after_help = with_kvm::VARIABLES)]
    WithKvm(with_kvm::Options),
    #[command(name = tandem_emulator::SUBCOMMAND, hide = true)]
    EmulatedHost {
        role: emulation::Role,
        #[arg(long)]
        shared: bool,
    },
    /// Measure round trips between two VMM processes, in each mode
    Pingpong(pingpong::Options),
    /// Run two linked guests, and fail if either fails
    #[command(after_help = PAIR_EXAMPLES)]
    Pair(Box<pair::Options>),
    /// Be the other end of a link, from the host
    #[command(after_help = PEER_EXAMPLES)]
    Peer(peer::Options),
    /// Serve ivshmem peers, Tandem and QEMU alike
    Broker(broker::Options),
    /// Inspect, poke or restart a guest that runs with --control
    #[command(after_help = CTL_EXAMPLES)]
    Ctl(ctl::Options),
    /// Print a trace as an exchange in two columns
    Trace(trace::Options),
    /// Say what this host can run, and how to make it faster
    Doctor,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page of tandem, or of one of its commands
    Man {
        #[arg(value_parser = ["run", "new", "guest", "with-kvm", "pingpong", "pair", "peer", "broker", "ctl", "trace", "doctor"])]
        command: Option<String>,
    },
}

fn main() -> ExitCode {
    let result = Cli::try_parse().map_or_else(|error| print_usage(&error), run);
    ExitCode::from(result.unwrap_or_else(|failure| status::report_failure(&*failure)))
}

/// Prints the help, the version, or what is wrong with the command line.
fn print_usage(error: &clap::Error) -> status::CommandResult {
    if !error.use_stderr() {
        return Ok(error.print().map(|()| SUCCESS)?);
    }
    signals::survive_file_size_limit();
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    session::discard_stale_reports(&arguments, None);
    let _ = error.print();
    qemu_options::pointers(&arguments).iter().for_each(|pointer| stdio::say(pointer));
    Ok(status::WRONG_USAGE)
}

fn run(cli: Cli) -> status::CommandResult {
    // A program that takes this process over must find it as our caller left it.
    if !matches!(cli.command, Some(Command::WithKvm(_))) {
        limits::raise();
    }
    match cli.command {
        Some(Command::WithKvm(options)) => with_kvm::main(options),
        Some(Command::EmulatedHost { role, shared }) => emulation::serve(role, shared),
        Some(Command::Guest(action)) => linux::main(action),
        None => guest::main(cli.guest),
        Some(Command::New(options)) => new::main(&options),
        Some(Command::Run(options)) => run::main(options),
        Some(Command::Pingpong(options)) => pingpong::main(&options),
        Some(Command::Pair(options)) => pair::main(*options),
        Some(Command::Peer(options)) => peer::main(options),
        Some(Command::Broker(options)) => broker::main(options),
        Some(Command::Ctl(options)) => ctl::main(options),
        Some(Command::Trace(options)) => trace::main(options),
        Some(Command::Doctor) => doctor::main(),
        Some(Command::Completions { shell }) => print_completions(shell),
        Some(Command::Man { command }) => print_man_page(command.as_deref()),
    }
}

fn print_completions(shell: clap_complete::Shell) -> status::CommandResult {
    // The generator panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tandem", &mut script);
    Ok(std::io::stdout().write_all(&script).map(|()| SUCCESS)?)
}

fn print_man_page(name: Option<&str>) -> status::CommandResult {
    let mut tandem = Cli::command();
    tandem.build();
    let command = name.and_then(|name| tandem.find_subcommand(name)).unwrap_or(&tandem);
    Ok(clap_mangen::Man::new(command.clone())
        .source(concat!("tandem ", env!("CARGO_PKG_VERSION")))
        .render(&mut std::io::stdout())
        .map(|()| SUCCESS)?)
}

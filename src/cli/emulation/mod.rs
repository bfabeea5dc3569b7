//! Running in the emulated host: any command with `tandem with-kvm`, and Tandem's own by themselves.

mod moving;

mod command;

use clap::ValueEnum;
pub use command::EmulatedCommand;
pub use moving::{EmulationOptions, INVITED, Move, translate};
use tandem_spec::status;

use crate::status::CommandResult;

/// The two processes behind an emulated host.
#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    Server,
    Agent,
}

pub fn serve(role: Role, is_shared: bool) -> CommandResult {
    match role {
        Role::Server => tandem_emulator::server::main()?,
        Role::Agent => tandem_emulator::agent::main(is_shared)?,
    }
    Ok(status::SUCCESS)
}

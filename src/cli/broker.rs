//! `tandem broker`: an ivshmem server, until a signal ends it.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc;

use clap::Args;
use tandem::{Broker, BrokerBuilder, Outcome, ProcessSandbox};
use tandem_os::await_readable;
use tandem_spec::values;

use crate::emulation::{EmulationOptions, translate};
use crate::sandbox::SandboxOptions;
use crate::status::CommandResult;
use crate::{signals, stdio};

#[derive(Args)]
pub struct Options {
    /// Where to listen; give it to --ivshmem, or to QEMU's -chardev socket
    socket: PathBuf,
    /// The shared memory, a power of two from 4K [default: 4M, or the memory file's]
    #[arg(long, value_name = "SIZE", value_parser = values::byte_size)]
    shm: Option<u64>,
    /// Each peer's vectors, 1 to 64
    #[arg(long, value_name = "N", default_value_t = 1)]
    vectors: u16,
    /// Keep the memory in FILE, for other programs to map
    #[arg(long, value_name = "FILE")]
    memory_file: Option<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    emulation: EmulationOptions,
}

enum Message {
    Refusal(tandem::Error),
    Violation,
    End(Outcome),
}

pub fn main(mut options: Options) -> CommandResult {
    if let Some(mut moving) =
        options.emulation.decide([].into_iter(), vec![options.socket.clone()])?
    {
        options.memory_file.iter().try_for_each(|file| moving.pass_memory_file(file))?;
        return moving.finish();
    }
    options.memory_file.iter_mut().chain([&mut options.socket]).for_each(translate);
    let builder = Broker::builder(&options.socket).vectors(options.vectors);
    let builder = options.shm.into_iter().fold(builder, BrokerBuilder::shm_bytes);
    let builder = options.memory_file.iter().fold(builder, BrokerBuilder::memory_file);
    let confinement = options.sandbox.enter(ProcessSandbox::default().broker(&builder))?;
    // The broker's thread must not wait for standard error, so a refusal may go unsaid.
    let (sender, messages) = mpsc::sync_channel(16);
    let on_signal = sender.clone();
    signals::watch(move |signal| {
        _ = on_signal.send(Message::End(Outcome::Signalled(signal as i32)))
    })?;
    if let Some(confinement) = confinement {
        let on_violation = sender.clone();
        stdio::spawn("sandbox", move || {
            while confinement.check().is_ok() {
                let _ = await_readable([confinement.as_fd()], None);
            }
            let _ = on_violation.send(Message::Violation);
        })?;
    }
    let _broker =
        builder.on_refusal(move |why| _ = sender.try_send(Message::Refusal(why))).start()?;
    stdio::say(&format!("serving ivshmem at {}", options.socket.display()));
    loop {
        match messages.recv()? {
            Message::Refusal(why) => stdio::say(&format!("a client was {why}")),
            Message::Violation => crate::sandbox::check()?,
            Message::End(outcome) => return Ok(outcome.exit_status()),
        }
    }
}

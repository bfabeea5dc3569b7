//! One check for each parser that meets a guest, a peer or a file. Each turns any bytes into input,
//! panics at a fault, and says whether the input got past the parser's first refusals.
//!
//! `cargo test` runs them on seeded bytes, and `scripts/fuzz` under libFuzzer.

mod boot_cache;
mod chipset;
mod control;
mod debugging;
mod exec_channel;
mod fault;
mod findings;
mod kernel;
mod kernel_files;
mod mailbox;
mod pci;
mod queue;
mod rpmsg;
mod share;
mod sockets;
mod system_file;
mod tunnel;
mod virtio;

mod input;

pub use boot_cache::boot_cache;
pub use chipset::chipset;
pub use control::control;
pub use debugging::{boot_log, linux_modules, post_mortem, trace, watched_rings};
pub use exec_channel::exec_channel;
pub use fault::fault;
pub use findings::findings;
pub use kernel::{firmware, kernel};
pub use kernel_files::{installed_kernel, kernel_config};
pub use mailbox::mailbox;
pub use pci::{ivshmem_registers, msix, pci_config};
pub use queue::queue;
pub use rpmsg::rpmsg;
pub use share::share;
pub use sockets::{ivshmem_protocol, link_greeting};
pub use system_file::system_file;
pub use tunnel::tunnel;
pub use virtio::virtio;

/// One check.
pub type Check = fn(&[u8]) -> bool;

/// Takes each check, with the number of seeded inputs that `cargo test` gives it.
macro_rules! targets {
    ($($check:ident: $count:literal,)*) => {
        /// Every check, with its name.
        pub const TARGETS: &[(&str, Check)] = &[$((stringify!($check), $check)),*];

        #[cfg(test)]
        mod tests {
            $(#[test] fn $check() { super::on_seeds(super::$check, $count) })*
        }
    };
}

targets! {
    pci_config: 300,
    msix: 300,
    chipset: 3000,
    mailbox: 300,
    ivshmem_registers: 200,
    virtio: 500,
    share: 400,
    link_greeting: 300,
    ivshmem_protocol: 300,
    control: 5000,
    exec_channel: 1000,
    findings: 3000,
    queue: 3000,
    rpmsg: 3000,
    watched_rings: 300,
    post_mortem: 1000,
    linux_modules: 1000,
    boot_log: 300,
    trace: 1000,
    kernel: 2000,
    firmware: 2000,
    system_file: 3000,
    fault: 3000,
    boot_cache: 300,
    kernel_config: 2000,
    installed_kernel: 2000,
    tunnel: 200,
}

/// A check that no input gets into would pass whatever the code did.
#[cfg(test)]
fn on_seeds(check: Check, count: u64) {
    let goes_deep = |&seed: &u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..2000)];
        random.fill(&mut bytes);
        std::panic::catch_unwind(|| check(&bytes)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let deep = (0..count).filter(goes_deep).count();
    assert!(deep as u64 >= count / 50, "only {deep} of {count} inputs went deep");
}

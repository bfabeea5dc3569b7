//! Runs a part where it can run: on this host, in an emulated one, or not at all.

use crate::context::{Context, progress};
use crate::emulated;
use crate::parts::{Needs, Part};
use crate::results::Section;

/// A part that needs an emulated host takes minutes, so it runs only if it `is_asked_for`.
pub fn run(context: &Context, part: &Part, is_asked_for: bool) -> Section {
    let (name, title) = (part.name.into(), part.title.into());
    let mut section = Section { name, title, host: context.host_kind(), ..Section::default() };
    eprintln!("{} …", part.name);
    let result = match (part.needs, &context.host) {
        (Needs::AnyKvm, Err(why)) => {
            section.not_run("all", why);
            Ok(())
        }
        (Needs::AnyKvm, Ok(_)) => (part.run)(context, &mut section),
        (Needs::Linux, _) if context.can_boot_linux() => (part.run)(context, &mut section),
        (Needs::Linux | Needs::Swap, _) if !is_asked_for => {
            let why =
                format!("it takes minutes in an emulated host; run `cargo bench -- {}`", part.name);
            section.not_run("all", why);
            Ok(())
        }
        (Needs::Linux, _) => emulated::run(context, part.name, None, &mut section),
        (Needs::Swap, _) => (part.run)(context, &mut section),
    };
    progress("");
    section.failed = result.err().map(|error| error.to_string());
    section
}

//! What must hold between the parts of a system before anything is started.

use std::collections::BTreeSet;
use std::fmt;

use tandem_link::ivshmem::{MAX_PEERS, check_vectors};
use tandem_spec::{
    Error, ErrorKind, Expectations, LinkKind, LinkSpec, ProcessSpec, SystemSpec, values,
};

use super::wiring::links_named_in;
use crate::guest::{ONLY_GUEST, blame_guest, check_guests, check_link_count};
use crate::spelling::unknown;

const LONGEST_NAME: usize = 64;

/// The three kinds of thing that have a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Guest,
    Link,
    Process,
}

impl Part {
    /// Its word in messages, and in the system file.
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Guest => "guest",
            Self::Link => "link",
            Self::Process => "process",
        }
    }

    /// How many of them a system may have.
    pub(super) fn limit(self) -> usize {
        match self {
            Self::Guest => 256,
            Self::Link => 1024,
            Self::Process => 64,
        }
    }

    /// Puts the name of this part before `error`.
    pub(super) fn blame(self, name: &str, error: Error) -> Error {
        match self {
            Self::Guest => blame_guest(name, error),
            Self::Link => error.about(format!("{self} {name}")),
            Self::Process => error.about(format!("{self} {name}")).of_member(name),
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// An error, with its place in the spec, from which the system file finds its line.
pub(super) struct Mistake {
    pub(super) place: Option<(Part, String)>,
    pub(super) key: Option<&'static str>,
    pub(super) error: Error,
}

impl From<Mistake> for Error {
    fn from(Mistake { place, error, .. }: Mistake) -> Self {
        match place {
            Some((part, name)) => part.blame(&name, error),
            None => error,
        }
    }
}

/// What is wrong with a part, and the key that it is about.
type Flaw = (Option<&'static str>, Error);

fn flaw(key: &'static str, why: impl Into<String>) -> Flaw {
    (Some(key), Error::config(why))
}

pub(super) fn check(spec: &SystemSpec) -> Result<(), Mistake> {
    if spec.guests.is_empty() {
        let error = Error::config("a system needs a guest, such as a table [guest.NAME]");
        return Err(Mistake { place: None, key: None, error });
    }
    let at = |part, name: &str| {
        let place = Some((part, name.to_owned()));
        move |(key, error)| Mistake { place, key, error }
    };
    let guests = spec.guests.iter().enumerate().map(|(index, it)| (Part::Guest, index, &it.0));
    let processes =
        spec.processes.iter().enumerate().map(|(index, it)| (Part::Process, index, &it.0));
    let links = spec.links.iter().enumerate().map(|(index, it)| (Part::Link, index, &it.0));
    let is_alone = spec.guests.len() + spec.links.len() + spec.processes.len() == 1;
    let mut taken = BTreeSet::new();
    for (part, index, name) in
        guests.chain(processes).chain(links).filter(|_| !is_alone || spec.guests[0].0 != ONLY_GUEST)
    {
        // Guests and processes share their names, since each member has a prefix and a log.
        let is_new = taken.insert((part == Part::Link, name.to_ascii_lowercase()));
        check_name(part, index, name, is_new).map_err(|error| at(part, name)((None, error)))?;
    }

    let mut exposed = BTreeSet::new();
    for (name, process) in &spec.processes {
        check_process(process, spec, &mut exposed).map_err(at(Part::Process, name))?;
    }
    for (name, link) in &spec.links {
        check_link(link, spec, name, exposed.contains(name)).map_err(at(Part::Link, name))?;
    }
    if let Some((name, _)) = spec.guests.iter().filter(|(_, guest)| guest.stdin).nth(1) {
        return Err(at(Part::Guest, name)(flaw("stdin", "only one guest can read standard input")));
    }
    for (name, guest) in &spec.guests {
        let in_system = spec.links.iter().filter(|(_, link)| link.guests.contains(name)).count();
        let count = in_system
            + guest.sockets.mbox_peer.len()
            + guest.sockets.ivshmem.len()
            + guest.remoteproc.len();
        let checked = check_link_count(count).map_err(|error| (None, error));
        checked.and(check_patterns(&guest.expectations)).map_err(at(Part::Guest, name))?;
    }
    check_guests(&spec.guests, spec.seed)
        .map_err(|(name, key, error)| at(Part::Guest, name)((Some(key), error)))
}

/// Only for a system that judges its guests. Any other runs their commands by [`crate::Guest::run`].
pub(super) fn check_tap(spec: &SystemSpec) -> Result<(), Mistake> {
    match spec.guests.iter().find(|(_, it)| it.finding_rules.tap && it.exec.is_none()) {
        Some((name, _)) => Err(Mistake {
            place: Some((Part::Guest, name.clone())),
            key: Some("tap"),
            error: Error::config(
                "TAP is read from a command's output, and this guest has no `exec`",
            ),
        }),
        None => Ok(()),
    }
}

/// `index` counts the parts of this kind before it.
fn check_name(part: Part, index: usize, name: &str, is_new: bool) -> Result<(), Error> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    if index >= part.limit() {
        Err(too_many(part))
    } else if !(1..=LONGEST_NAME).contains(&name.len()) || !name.bytes().all(is_plain) {
        let why = format!("a name has 1 to {LONGEST_NAME} letters, digits, \"_\" or \"-\"");
        Err(Error::config(why))
    } else if !is_new {
        Err(Error::config("that name is taken, perhaps in another letter case"))
    } else {
        Ok(())
    }
}

pub(super) fn too_many(part: Part) -> Error {
    let ending = if part == Part::Process { "es" } else { "s" };
    Error::config(format!("a system has at most {} {part}{ending}", part.limit()))
}

fn check_patterns(expectations: &Expectations) -> Result<(), Flaw> {
    for (key, patterns) in [("expect", &expectations.expect), ("fail_on", &expectations.fail_on)] {
        patterns
            .iter()
            .try_for_each(|it| values::regex(it).map(drop))
            .map_err(|why| flaw(key, why))?;
    }
    Ok(())
}

/// Adds the links whose sockets the process is given to `exposed`.
fn check_process(
    process: &ProcessSpec,
    spec: &SystemSpec,
    exposed: &mut BTreeSet<String>,
) -> Result<(), Flaw> {
    if process.command.first().is_none_or(|program| program.is_empty()) {
        return Err(flaw("command", "it needs a command: a program and its arguments"));
    }
    if process.command.iter().any(|word| word.as_encoded_bytes().contains(&0)) {
        return Err(flaw("command", "its command holds a NUL byte"));
    }
    for name in links_named_in(&process.command) {
        let known = spec.links.iter().map(|(name, _)| name.as_str());
        if !known.clone().any(|known| known == name) {
            return Err(flaw("command", unknown("link", &name, known)));
        }
        exposed.insert(name);
    }
    check_patterns(&process.expectations)
}

/// `is_exposed` says whether a process is given the link's socket.
fn check_link(
    link: &LinkSpec,
    spec: &SystemSpec,
    name: &str,
    is_exposed: bool,
) -> Result<(), Flaw> {
    let count = link.guests.len();
    let socket = format!("{{link.{name}}}");
    let refused = |key, why| (Some(key), Error::from_cause(ErrorKind::Config, why));
    if count > usize::from(MAX_PEERS) {
        return Err(flaw("guests", format!("a link has at most {MAX_PEERS} guests, not {count}")));
    }
    for (index, guest) in link.guests.iter().enumerate() {
        let known = spec.guests.iter().map(|(name, _)| name.as_str());
        if spec.processes.iter().any(|(name, _)| name == guest) {
            let why = format!(
                "{guest:?} is a process; leave it out here, and put {socket} in its command"
            );
            return Err(flaw("guests", why));
        } else if !known.clone().any(|known| known == guest) {
            return Err(flaw("guests", unknown("guest", guest, known)));
        } else if link.guests[..index].contains(guest) {
            return Err(flaw("guests", format!("{guest:?} is named twice")));
        }
    }
    link.shm.map(tandem_link::check_shm_size).transpose().map_err(|why| refused("shm", why))?;
    link.vectors.map(check_vectors).transpose().map_err(|why| refused("vectors", why))?;
    let on_link = spec.guests.iter().filter(|(name, _)| link.guests.contains(name));
    let sizes = BTreeSet::from_iter(on_link.filter_map(|(_, guest)| guest.sockets.shm));
    match (
        link.kind.unwrap_or_default(),
        count + usize::from(is_exposed) + usize::from(link.scripted),
    ) {
        (LinkKind::Mailbox, _) if link.scripted && count != 1 => {
            Err(flaw("scripted", "a scripted peer needs a link with exactly one guest"))
        }
        (LinkKind::Mailbox, _) if link.vectors.is_some() => {
            Err(flaw("vectors", "only a link of the kind \"ivshmem\" has vectors"))
        }
        (LinkKind::Mailbox, _) if link.shm.is_none() && sizes.len() > 1 => {
            Err(flaw("shm", "its guests name two sizes of shared memory; give the link one"))
        }
        (LinkKind::Mailbox, 2) | (LinkKind::Ivshmem, 1..) => Ok(()),
        (LinkKind::Mailbox, ends) => Err(flaw(
            "guests",
            format!(
                "a mailbox has two ends, not {ends}: two guests, or one and a process with {socket} in its command, or one and `scripted = true`"
            ),
        )),
        (LinkKind::Ivshmem, _) => Err(flaw("guests", "nobody is on this link; name its guests")),
    }
}

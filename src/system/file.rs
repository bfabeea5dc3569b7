//! The system file. docs/system.md describes it.
//!
//! serde turns each table into its spec. The document stays at hand with the place of each key, so
//! that every mistake can be shown with its line.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_aux::serde_introspection::serde_introspect;
use tandem_spec::values::printable;
use tandem_spec::{
    Error, ErrorKind, GdbAddress, GuestSpec, LinkSpec, ProcessSpec, Size, SystemSpec,
};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::check::{self, Mistake, Part};
use crate::spelling::unknown;

const VERSION: &str = "1";
const LARGEST_FILE: u64 = 1 << 20;
/// A user may look for these among a guest's keys, since `tandem --kernel` has them.
const RUN_OPTIONS: [&str; 12] = [
    "result",
    "junit",
    "log_dir",
    "trace",
    "control",
    "no_sandbox",
    "emulate",
    "no_emulate",
    "repeat",
    "no_shrink",
    "boot_cache",
    "boot_cache_limit",
];

/// The paths in the file count from `folder`, or else from its own.
pub(super) fn read(path: &Path, folder: Option<&Path>) -> Result<SystemSpec, Error> {
    let subject = format!("cannot read the system file {}", path.display());
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::from_cause(ErrorKind::Config, error).about(&subject))?;
    if bytes.len() as u64 > LARGEST_FILE {
        let why = format!("it is larger than {}, which is the limit", Size(LARGEST_FILE));
        return Err(Error::config(why).about(subject));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        Error::from_cause(ErrorKind::Config, error).about(subject).followed_by("; save it as UTF-8")
    })?;
    let folder = folder.or(path.parent()).unwrap_or(Path::new(""));
    Document { path, text: &text }.parse(folder)
}

struct Document<'a> {
    path: &'a Path,
    text: &'a str,
}

/// A table whose keys are being taken out, a spec's worth at a time.
struct Table<'a> {
    document: &'a Document<'a>,
    /// Its dotted name, such as `guest.mcu`; empty for the top.
    name: String,
    entries: DeTable<'a>,
    /// The keys that have been looked for.
    known: Vec<&'static str>,
}

impl<'a> Document<'a> {
    fn parse(&'a self, folder: &Path) -> Result<SystemSpec, Error> {
        let root =
            DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?.into_inner();
        let mut top =
            Table { document: self, name: String::new(), entries: root.clone(), known: Vec::new() };
        top.take_version()?;
        let mut spec: SystemSpec = top.take()?;
        let [guests, links, processes] =
            [Part::Guest, Part::Link, Part::Process].map(|it| top.take_parts(it));
        top.finish()?;

        for (name, mut table) in guests? {
            let mut guest: GuestSpec = table.take()?;
            (guest.expectations, guest.sockets, guest.tuning) =
                (table.take()?, table.take()?, table.take()?);
            (guest.finding_rules, guest.fault_rules) = (table.take()?, table.take()?);
            table.finish()?;
            count_paths_from(folder, &mut guest);
            spec.guests.push((name, guest));
        }
        for (name, mut table) in links? {
            spec.links.push((name, table.take::<LinkSpec>()?));
            table.finish()?;
        }
        for (name, mut table) in processes? {
            let mut process: ProcessSpec = table.take()?;
            process.expectations = table.take()?;
            table.finish()?;
            process.folder = Some(folder.into()).filter(|it: &PathBuf| !it.as_os_str().is_empty());
            spec.processes.push((name, process));
        }
        let checked = check::check(&spec)
            .and_then(|()| check::check_tap(&spec))
            .and_then(|()| check_files(&spec));
        checked.map(|()| spec).map_err(|mistake| self.locate(mistake, &root))
    }

    /// Puts the file, the line of byte `offset`, and the dotted `key` before `error`.
    fn error_at(&self, offset: usize, key: &str, error: Error) -> Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let error = if key.is_empty() { error } else { error.about(printable(key)) };
        error.about(format!("{}:{line}", self.path.display()))
    }

    /// There is no document to find the key in, so the line itself is shown.
    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let offset = error.span().map_or(0, |span| span.start);
        let start =
            self.text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
        let line = self.text[start..].lines().next().unwrap_or_default().trim();
        let why = format!("{}, in `{}`", printable(error.message()), printable(line));
        self.error_at(offset, "", Error::config(why).with_cause(error.clone()))
    }

    fn locate(&self, Mistake { place, key, error }: Mistake, root: &DeTable) -> Error {
        let Some((part, name)) = place else { return self.error_at(0, "", error) };
        let names = Vec::from_iter([part.word(), &name].into_iter().chain(key));
        // A key that is missing has no line, so that of its table is given.
        let (mut table, mut offset) = (Some(root), 0);
        for name in &names {
            let Some((key, value)) = table.and_then(|it| it.get_key_value(*name)) else { break };
            (table, offset) = (value.get_ref().as_table(), key.span().start);
        }
        self.error_at(offset, &names.join("."), error)
    }
}

impl<'a> Table<'a> {
    fn error_at(&self, key: &Spanned<impl AsRef<str>>, error: Error) -> Error {
        let dot = if self.name.is_empty() { "" } else { "." };
        let name = format!("{}{dot}{}", self.name, key.get_ref().as_ref());
        self.document.error_at(key.span().start, &name, error)
    }

    /// This comes before all else, since a file of a later version may have any keys.
    fn take_version(&mut self) -> Result<(), Error> {
        self.known.push("version");
        let Some((key, value)) = self.entries.remove_entry("version") else {
            let misspelt = self
                .entries
                .keys()
                .find(|key| strsim::jaro_winkler(&key.get_ref().to_lowercase(), "version") > 0.85);
            if let Some(key) = misspelt {
                let why = unknown("key", key.get_ref(), ["version"].into_iter());
                return Err(self.error_at(key, Error::config(why)));
            }
            let why = format!("it is missing; begin the file with `version = {VERSION}`");
            return Err(self.document.error_at(0, "version", Error::config(why)));
        };
        let written = self.document.text.get(value.span()).unwrap_or_default();
        if written.trim_matches(['"', '\'']) == VERSION {
            return Ok(());
        }
        let why = format!("this Tandem reads version {VERSION}, not {}", printable(written));
        Err(self.error_at(&key, Error::config(why)))
    }

    /// Takes out the keys that are fields of `T`.
    fn take<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let fields = serde_introspect::<T>();
        self.known.extend(fields);
        let taken =
            DeTable::from_iter(fields.iter().filter_map(|&it| self.entries.remove_entry(it)));
        let deserialize =
            |table: DeTable<'a>| T::deserialize(Deserializer::from(Spanned::new(0..0, table)));
        deserialize(taken.clone()).map_err(|error| {
            let fails_alone =
                |entry: &(_, _)| deserialize(DeTable::from_iter([entry.clone()])).is_err();
            let error = Error::config(printable(error.message())).with_cause(error);
            match taken.into_iter().find(fails_alone) {
                Some((key, _)) => self.error_at(&key, error),
                None => self.document.error_at(0, &self.name, error),
            }
        })
    }

    /// Takes out the tables `[PART.NAME]`, in the file's order.
    fn take_parts(&mut self, part: Part) -> Result<Vec<(String, Self)>, Error> {
        self.known.push(part.word());
        let not_named =
            || Error::config(format!("each {part} is a table with a name: [{part}.NAME]"));
        let Some((key, value)) = self.entries.remove_entry(part.word()) else {
            return Ok(Vec::new());
        };
        let DeValue::Table(parts) = value.into_inner() else {
            return Err(self.error_at(&key, not_named()));
        };
        let mut parts = Vec::from_iter(parts);
        parts.sort_by_key(|(key, _)| key.span().start);
        let table = |(index, (key, value)): (usize, (Spanned<_>, Spanned<DeValue<'a>>))| {
            let (document, name) = (self.document, format!("{part}.{}", key.get_ref()));
            let refuse = |error| Err(document.error_at(key.span().start, &name, error));
            match value.into_inner() {
                _ if index >= part.limit() => refuse(check::too_many(part)),
                DeValue::Table(entries) => Ok((
                    format!("{}", key.get_ref()),
                    Self { document, name, entries, known: Vec::new() },
                )),
                _ => refuse(not_named()),
            }
        };
        parts.into_iter().enumerate().map(table).collect()
    }

    /// Refuses the first key that is left.
    fn finish(self) -> Result<(), Error> {
        let Some(key) = self.entries.keys().min_by_key(|key| key.span().start) else {
            return Ok(());
        };
        let why = match RUN_OPTIONS.iter().find(|&option| option == key.get_ref()) {
            Some(option) => {
                format!(
                    "this is no key, but an option for the whole: `tandem run --{}`",
                    option.replace('_', "-")
                )
            }
            None => unknown("key", key.get_ref(), self.known.iter().copied()),
        };
        Err(self.error_at(key, Error::config(why)))
    }
}

fn count_paths_from(folder: &Path, guest: &mut GuestSpec) {
    let shares = guest.share.iter_mut().map(|share| &mut share.folder);
    let mailboxes = guest.sockets.mbox_peer.iter_mut().map(|link| &mut link.socket);
    let servers = guest.sockets.ivshmem.iter_mut().map(|link| &mut link.socket);
    let memories = guest.sockets.ivshmem_plain.iter_mut().map(|memory| &mut memory.file);
    let firmware = guest.remoteproc.iter_mut().map(|remote| &mut remote.firmware);
    let links = mailboxes.chain(servers).chain(memories).chain(firmware);
    for path in guest
        .kernel
        .iter_mut()
        .chain(&mut guest.rootfs)
        .chain(&mut guest.core)
        .chain(shares)
        .chain(links)
    {
        *path = folder.join(&path);
    }
    for gdb in guest.gdb_stubs_mut() {
        if let GdbAddress::Socket(path) = &mut gdb.address {
            *path = folder.join(&path);
        }
    }
    guest.initrd_folder = folder.into();
}

/// Finds a file that is missing or of the wrong kind while its line can still be named.
fn check_files(spec: &SystemSpec) -> Result<(), Mistake> {
    for (name, guest) in &spec.guests {
        let bare = GuestSpec {
            initrd: None,
            share: Vec::new(),
            cmdline: Vec::new(),
            exec: None,
            rootfs: None,
            remoteproc: Vec::new(),
            ..guest.clone()
        };
        let with_cmdline = GuestSpec { cmdline: guest.cmdline.clone(), ..bare.clone() };
        let with_initrd = GuestSpec { initrd: guest.initrd.clone(), ..with_cmdline.clone() };
        let with_exec = GuestSpec { exec: guest.exec.clone(), ..with_initrd.clone() };
        let with_rootfs = GuestSpec { rootfs: guest.rootfs.clone(), ..with_exec.clone() };
        let with_shares = GuestSpec { remoteproc: Vec::new(), ..guest.clone() };
        if tandem_machine::check_files(guest).is_ok() {
            continue;
        }
        // The key to blame is the first one with which the guest no longer passes.
        for (key, partial) in [
            ("kernel", &bare),
            ("cmdline", &with_cmdline),
            ("initrd", &with_initrd),
            ("exec", &with_exec),
            ("rootfs", &with_rootfs),
            ("share", &with_shares),
            ("remoteproc", guest),
        ] {
            let place = Some((Part::Guest, name.clone()));
            tandem_machine::check_files(partial).map_err(|error| Mistake {
                place,
                key: Some(key),
                error,
            })?;
        }
    }
    Ok(())
}

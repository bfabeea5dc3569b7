//! Saving a whole system at one instant, and putting it back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tandem_link::SharedMemory;
use tandem_machine::Pages;
use tandem_spec::{Error, ErrorKind};

use super::builder::SystemBuilder;
use super::check::Part;
use super::judge::SavedProgress;
use super::{Member, System};
use crate::guest::{Builder, Frozen, Guest, GuestCheckpoint, LinkEnd, link_id};

/// How long a guest that is between two boots goes on before the next try to freeze it.
const RESTART_POLL: Duration = Duration::from_millis(1);

/// It fits any system that was started from the same description.
#[derive(Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub(super) members: Vec<SavedMember>,
    /// Each link's memory, in the order in which the guests have them.
    memories: Vec<Pages>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedMember {
    pub(super) guest: GuestCheckpoint,
    progress: SavedProgress,
    /// What the patterns have seen of the console's last line.
    unfinished_line: Vec<u8>,
}

impl System {
    /// Saves every guest, device, link, remote processor and signal in flight at one instant, in place
    /// of any earlier checkpoint. The guests stand still meanwhile.
    ///
    /// It is refused, with the part's name, if the system has a part that cannot be saved: a link to
    /// another process, an outside process, a debugger, a scripted peer that is on its link, a command
    /// that runs, or a guest that has ended. A command's background job is no hindrance.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let mut latest = self.checkpoint.lock();
        let saved = self.freeze().and_then(|frozen| self.save(&frozen));
        let saved = saved.map_err(|error| error.about("cannot take a checkpoint"))?;
        *latest = Some((Arc::new(saved), self.referee.group().mark()));
        Ok(())
    }

    /// Puts the system back to its checkpoint, also after a guest has restarted. Only the pages that
    /// have changed are copied.
    ///
    /// The consoles, the findings, what has been expected and the time left until each deadline go
    /// back too. The files of a share and the [counters](crate::Guest::stats) do not. It is refused for
    /// the same reasons as a checkpoint, and once the system has passed or failed.
    pub fn restore(&self) -> Result<(), Error> {
        self.restore_and(|| {}).map_err(|error| error.about("cannot restore"))
    }

    /// Calls `before_going_on` when the checkpoint is back.
    pub(super) fn restore_and(&self, before_going_on: impl FnOnce()) -> Result<(), Error> {
        let latest = self.checkpoint.lock();
        let (saved, mark) =
            latest.as_ref().ok_or_else(|| Error::config("there is no checkpoint"))?;
        let mut frozen = self.freeze()?;
        if !self.referee.rewind(saved.members.iter().map(|it| it.progress.has_passed)) {
            return Err(is_over());
        }
        self.referee.group().rewind(*mark);
        self.put_back(saved, &mut frozen)
            .inspect_err(|error| frozen.iter().for_each(|guest| guest.fail(error.clone())))
            .map(|()| before_going_on())
    }

    fn freeze(&self) -> Result<Vec<Frozen<'_>>, Error> {
        if let Some(why) = &self.unsaveable {
            return Err(Error::config(why));
        }
        loop {
            let freeze =
                |(name, guest)| Guest::freeze(guest).map_err(|it| Part::Guest.blame(name, it));
            let mut frozen = self.guests().map(freeze).collect::<Result<Vec<_>, _>>()?;
            if frozen.iter_mut().try_fold(true, |all, it| it.quiesce().map(|it| it && all))? {
                return refuse_outside_peers(&frozen).map(|()| frozen);
            }
            drop(frozen);
            std::thread::sleep(RESTART_POLL);
        }
    }

    fn save(&self, frozen: &[Frozen]) -> Result<Checkpoint, Error> {
        if self.referee.is_decided() {
            return Err(is_over());
        }
        let save = |(member, guest): (&Member, &Frozen)| {
            let lines = member.console_lines.as_ref();
            Ok(SavedMember {
                guest: guest.save()?,
                progress: member.judge.save(),
                unfinished_line: lines.map(|it| it.lock().unfinished().clone()).unwrap_or_default(),
            })
        };
        let memories = memories(frozen).into_iter().map(|memory| Pages::of_shared(&memory));
        Ok(Checkpoint {
            members: self.members.iter().zip(frozen).map(save).collect::<Result<_, Error>>()?,
            memories: memories.collect::<Result<_, _>>()?,
        })
    }

    fn put_back(&self, saved: &Checkpoint, frozen: &mut [Frozen]) -> Result<(), Error> {
        for (guest, saved) in frozen.iter_mut().zip(&saved.members) {
            guest.match_remotes(&saved.guest)?;
        }
        for (memory, pages) in memories(frozen).iter().zip(&saved.memories) {
            pages.restore_shared(memory)?;
        }
        for ((member, guest), saved) in self.members.iter().zip(frozen).zip(&saved.members) {
            guest.restore(&saved.guest)?;
            member.judge.restore(&saved.progress);
            if let Some(lines) = &member.console_lines {
                lines.lock().unfinished().clone_from(&saved.unfinished_line);
            }
        }
        Ok(())
    }
}

impl SystemBuilder {
    /// The first part that lies outside this process, if there is one.
    pub(super) fn unsaveable(&self) -> Option<String> {
        let of_guest = |((name, spec), attachments): (&(String, _), &_)| {
            let guest =
                Builder { spec: Clone::clone(spec), attachments: Clone::clone(attachments) };
            let file = guest.spec.sockets.ivshmem_plain.first().map(|it| it.file.display());
            let why = guest
                .all_links()
                .first_socket()
                .map(|link| format!("{link} leads to another process"));
            let why = why.or(file.map(|file| format!("other processes may map the file {file}")));
            let why = why.or(guest.spec.gdb_stubs().next().map(|_| "it has a debugger".into()));
            why.map(|why| Part::Guest.blame(name, Error::config(why)).to_string())
        };
        let is_scripted_ivshmem = |link: &tandem_spec::LinkSpec| {
            link.scripted && link.kind == Some(tandem_spec::LinkKind::Ivshmem)
        };
        let process = self
            .spec
            .processes
            .first()
            .map(|(name, _)| format!("process {name} runs outside Tandem"));
        let link = self.spec.links.iter().find(|(_, link)| is_scripted_ivshmem(link));
        let link = link.map(|(name, _)| format!("link {name} is ivshmem with a scripted peer"));
        process
            .or(link)
            .or_else(|| self.spec.guests.iter().zip(&self.attachments).find_map(of_guest))
    }
}

fn is_over() -> Error {
    Error::new(ErrorKind::Ended, "the system has passed or failed")
}

/// Refuses a mailbox whose peer is none of the system's processors.
fn refuse_outside_peers(frozen: &[Frozen]) -> Result<(), Error> {
    let ends = Vec::from_iter(frozen.iter().flat_map(Frozen::link_ends));
    let is_alone =
        |end: &LinkEnd| ends.iter().filter(|it| Arc::ptr_eq(&it.memory, &end.memory)).count() < 2;
    match ends.iter().find(|end| end.has_mailbox_peer && is_alone(end)) {
        Some(end) => {
            Err(Error::config(format!("{} has a peer that is no part of the system", end.name)))
        }
        None => Ok(()),
    }
}

fn memories(frozen: &[Frozen]) -> Vec<Arc<SharedMemory>> {
    let (all, mut seen) = (frozen.iter().flat_map(Frozen::link_ends), BTreeSet::new());
    all.map(|end| end.memory).filter(|memory| seen.insert(link_id(memory))).collect()
}

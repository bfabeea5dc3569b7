//! The process that owns one QEMU, for as long as it has a member.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::spawn;

use tandem_link::PrivateListener;
use tandem_os::{Context, Role, Worker};
use tandem_spec::Error;

use crate::machine::Machine;
use crate::meeting;
use crate::process::QemuProcess;
use crate::wire::{self, Join, Notice, TandemBuild, failure};

enum ServerEvent {
    Came(UnixStream, Join),
    Left(u64),
    Booted(String),
    Died(String),
}

/// Takes the first member's connection as its standard input.
pub fn main() -> Result<(), Error> {
    let first =
        UnixStream::from(io::stdin().as_fd().try_clone_to_owned().context("take the client")?);
    let machine = wire::receive_exactly(&first).context("read from the client")?;
    let (events, inbox) = mpsc::channel();
    let mut server = Server {
        machine,
        events,
        qemu: None,
        address: None,
        names: BTreeSet::new(),
        placeholders: BTreeMap::new(),
        members: BTreeMap::new(),
    };
    let join = wire::receive_exactly(&first).context("read from the client")?;
    let mut event = ServerEvent::Came(first, join);
    for id in 0.. {
        match event {
            ServerEvent::Came(connection, join) => server.admit(id, connection, &join),
            ServerEvent::Left(member) => server.dismiss(member),
            ServerEvent::Booted(address) => {
                server.tell_all(&Notice::Ready(address.clone()));
                server.address = Some(address);
            }
            ServerEvent::Died(why) => {
                server.tell_all(&Notice::Failed(why));
                break;
            }
        }
        if server.members.is_empty() {
            break;
        }
        event = inbox.recv().expect("the server has a sender");
    }
    Ok(())
}

struct Server {
    machine: Machine,
    events: Sender<ServerEvent>,
    qemu: Option<QemuProcess>,
    /// Set once the agent runs.
    address: Option<String>,
    /// Those at which it takes new members.
    names: BTreeSet<String>,
    placeholders: BTreeMap<PathBuf, Worker>,
    members: BTreeMap<u64, (Arc<UnixStream>, Vec<PathBuf>)>,
}

impl Server {
    fn admit(&mut self, id: u64, connection: UnixStream, join: &Join) {
        let sockets = Vec::from_iter(join.sockets.iter().map(PathBuf::from));
        let notice = self
            .prepare_for(join, &sockets)
            .unwrap_or_else(|error| Notice::Failed(error.to_string()));
        if !matches!(notice, Notice::Joined) {
            self.remove_unused_placeholders();
            let _ = wire::send(&connection, &notice);
            return;
        }
        for notice in [notice].into_iter().chain(self.address.clone().map(Notice::Ready)) {
            let _ = wire::send(&connection, &notice);
        }
        let (connection, events) = (Arc::new(connection), self.events.clone());
        self.members.insert(id, (connection.clone(), sockets));
        spawn(move || {
            let _ = (&*connection).read(&mut [0]);
            events.send(ServerEvent::Left(id))
        });
    }

    fn prepare_for(&mut self, join: &Join, sockets: &[PathBuf]) -> Result<Notice, Error> {
        if join.is_optional && !sockets.iter().any(|it| self.placeholders.contains_key(it)) {
            return Ok(Notice::NotHere);
        }
        if self.qemu.as_ref().is_some_and(|qemu| !can_join(&join.build, &qemu.agent)) {
            return Err(failure(
                "another build of Tandem runs the emulated host for this socket; end its commands first",
            ));
        }
        for socket in sockets {
            match self.listen_for_members(socket) {
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                    Err(error).context("listen")?
                }
                Err(_) if self.qemu.is_none() => return Ok(Notice::NotHere),
                Err(_) => Err(failure(format!(
                    "{} belongs to another emulated host than this command's other sockets; keep them all in one folder",
                    socket.display()
                )))?,
                Ok(()) => {}
            }
            if !self.placeholders.contains_key(socket) {
                match PrivateListener::bind(socket) {
                    Ok(listener) => {
                        _ = self.placeholders.insert(socket.clone(), placeholder(listener)?)
                    }
                    Err(tandem_link::Error::InUse) => return Ok(Notice::Taken(socket.into())),
                    Err(error) => {
                        return Err(Error::from(error).about(format!("link {}", socket.display())));
                    }
                }
            }
        }
        if self.qemu.is_none() {
            let (booted, died) = (self.events.clone(), self.events.clone());
            let on_boot = move |address| _ = booted.send(ServerEvent::Booted(address));
            let on_end = move |why| _ = died.send(ServerEvent::Died(why));
            self.qemu = Some(QemuProcess::start(&self.machine, &join.build, on_boot, on_end)?);
        }
        Ok(Notice::Joined)
    }

    fn listen_for_members(&mut self, socket: &Path) -> io::Result<()> {
        let name = meeting::server_name(socket)?;
        if !self.names.contains(&name) {
            let (callers, events) = (meeting::listen(&name)?, self.events.clone());
            spawn(move || {
                for (caller, events) in callers.zip(std::iter::repeat(events)) {
                    spawn(move || {
                        wire::receive_exactly(&caller)
                            .map(|join| _ = events.send(ServerEvent::Came(caller, join)))
                    });
                }
            });
            self.names.insert(name);
        }
        Ok(())
    }

    /// The member waits for its connection to close, so it leaves no socket or process behind.
    fn dismiss(&mut self, id: u64) {
        let member = self.members.remove(&id);
        self.remove_unused_placeholders();
        if self.members.is_empty() {
            self.qemu = None;
        } else if let Some((connection, _)) = &member {
            let _ = connection.shutdown(std::net::Shutdown::Both);
        }
    }

    fn remove_unused_placeholders(&mut self) {
        self.placeholders.retain(|socket, _| self.members.values().any(|it| it.1.contains(socket)));
    }

    fn tell_all(&self, notice: &Notice) {
        self.members.values().for_each(|(connection, _)| _ = wire::send(connection, notice));
    }
}

/// If the agent's file has been replaced, the emulated host would mix pages of the two programs.
fn can_join(member: &TandemBuild, agent: &TandemBuild) -> bool {
    member.version == agent.version
        && (member.path != agent.path || member.modified == agent.modified)
}

/// Holds a link's path on this machine. A program here that names it then fails, where it would
/// otherwise wait for ever on a link of its own.
fn placeholder(listener: PrivateListener) -> Result<Worker, Error> {
    Ok(Worker::spawn("tandem-link", Role::Socket, move |stop| {
        while let Ok(Some(mut caller)) = listener.accept(stop) {
            let _ = caller.write_all(b"This link is inside Tandem's emulated host.\n");
        }
    })?)
}

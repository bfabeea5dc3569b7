//! What a run must take along into the emulated host, and what it finds changed there.

use std::path::{Path, PathBuf};

use nix::libc::{STDERR_FILENO, STDOUT_FILENO};
use tandem::Error;
use tandem_spec::{GdbAddress, SystemSpec};

use super::SessionOptions;
use super::destination::Destination;
use super::output::Layout;
use super::report_file::cannot_write;
use crate::emulation::{Move, translate};

fn sockets(spec: &mut SystemSpec) -> impl Iterator<Item = &mut PathBuf> {
    spec.guests.iter_mut().flat_map(|(_, guest)| {
        let mailboxes = guest.sockets.mbox_peer.iter_mut().map(|link| &mut link.socket);
        mailboxes.chain(guest.sockets.ivshmem.iter_mut().map(|link| &mut link.socket))
    })
}

fn memory_files(spec: &mut SystemSpec) -> impl Iterator<Item = &mut PathBuf> {
    spec.guests
        .iter_mut()
        .flat_map(|(_, guest)| &mut guest.sockets.ivshmem_plain)
        .map(|it| &mut it.file)
}

/// The emulated host has no network, so a port becomes a socket there.
fn gdb_path(address: &GdbAddress) -> PathBuf {
    match address {
        GdbAddress::Socket(path) => path.clone(),
        GdbAddress::Port(port) => format!("/tandem-gdb-{port}").into(),
    }
}

impl SessionOptions {
    /// Replaces the paths that differ in the emulated host. Does nothing in a run that has not moved.
    pub(super) fn translate_paths(&mut self, spec: &mut SystemSpec) {
        let own = [&mut self.result, &mut self.junit, &mut self.trace, &mut self.control];
        own.into_iter().flatten().for_each(translate);
        sockets(spec).for_each(translate);
        memory_files(spec).for_each(translate);
        for gdb in spec.guests.iter_mut().flat_map(|(_, guest)| guest.gdb_stubs_mut()) {
            let mut path = gdb_path(&gdb.address);
            translate(&mut path);
            gdb.relayed_to = Some(path).filter(|it| *it != gdb_path(&gdb.address));
        }
    }

    pub(super) fn decide_move(&self, spec: &mut SystemSpec) -> Result<Option<Move>, Error> {
        let sockets = sockets(spec).map(|it| it.clone()).collect();
        self.emulation.decide(spec.guests.iter().map(|(_, guest)| guest), sockets)
    }

    /// Tells `moving` which streams, sockets and memory files the run needs in the emulated host.
    pub(super) fn forward_streams(
        &self,
        moving: &mut Move,
        spec: &mut SystemSpec,
        layout: Layout,
        file: Option<&Path>,
    ) -> Result<(), Error> {
        if let Some(file) = file.filter(|it| !it.is_file() || Destination::is_descriptor(it)) {
            let why =
                "the emulated host must read it again, so it cannot be a pipe or a descriptor";
            return Err(Error::config(why).about(format!("system file {}", file.display())));
        }
        for path in [&self.result, &self.junit, &self.trace].into_iter().flatten() {
            match Destination::of(path) {
                Destination::OwnFile => {}
                Destination::Descriptor(fd @ (STDOUT_FILENO | STDERR_FILENO)) => {
                    moving.pass_stream(path, Err(fd))
                }
                other => moving.pass_stream(
                    path,
                    Ok(other.open(path).map_err(|error| cannot_write(path, error))?),
                ),
            }
        }
        self.control.iter().try_for_each(|path| moving.pass_control(path))?;
        for gdb in spec.guests.iter().flat_map(|(_, guest)| guest.gdb_stubs()) {
            moving.pass_gdb(&gdb.address, &gdb_path(&gdb.address))?;
        }
        memory_files(spec).try_for_each(|path| moving.pass_memory_file(path))?;
        let is_console = layout.is_interactive(spec);
        if is_console || spec.guests.iter().any(|(_, guest)| guest.stdin) {
            moving.pass_input(is_console);
        }
        Ok(())
    }
}

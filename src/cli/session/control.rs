//! `--control`: a socket that takes one JSON request a line, and answers each with one.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tandem::{
    Error, ErrorKind, Event, Guest, MailboxState, ONLY_GUEST, Outcome, State, StopToken, System,
};
use tandem_link::PrivateListener;
use tandem_os::{Role, Worker};

use crate::request::{self, Action, EventKind, Request};
use crate::status::CommandResult;
use crate::stdio;

const VERSION: u32 = 1;
const MAX_CLIENTS: usize = 64;

pub(super) struct ControlSocket(PrivateListener);

impl ControlSocket {
    pub(super) fn bind(path: &Path) -> Result<Self, Error> {
        let failed = |error| Error::from(error).about(format!("control socket {}", path.display()));
        PrivateListener::bind(path).map(Self).map_err(failed)
    }

    /// `token` must be the system's. Dropping the worker removes the socket.
    pub(super) fn serve(self, system: Arc<System>, token: StopToken) -> Result<Worker, Error> {
        let clients = Arc::new(());
        Ok(Worker::spawn("tandem-control", Role::Process, move |stop| {
            let failed = |error| {
                let error = Error::from_cause(ErrorKind::Host, error).about("control socket");
                token.stop_with(Outcome::Failed(error));
            };
            while let Ok(Some(stream)) = self.0.accept(stop).map_err(failed) {
                if Arc::strong_count(&clients) > MAX_CLIENTS {
                    reply(
                        &stream,
                        Err(format!("{MAX_CLIENTS} clients are connected already").into()),
                    );
                    continue;
                }
                let (system, token, client) = (system.clone(), token.clone(), clients.clone());
                // Without a thread, the client meets the end of the file.
                let _ = stdio::spawn("client", move || {
                    converse(&stream, &system, &token);
                    drop(client);
                });
            }
        })?)
    }
}

fn converse(stream: &UnixStream, system: &System, token: &StopToken) {
    for request in request::read_all(stream) {
        let is_stop =
            request.as_ref().is_ok_and(|it| it.action == Action::Stop {} && it.guest.is_none());
        reply(stream, request.map_err(Box::from).and_then(|request| answer(&request, system)));
        // This comes after the reply, since the process ends.
        if is_stop {
            token.stop();
        }
    }
}

fn reply(mut stream: &UnixStream, answer: CommandResult<Value>) {
    let is_ok = answer.is_ok();
    let mut object = answer.unwrap_or_else(|error| json!({ "error": error.to_string() }));
    (object["ok"], object["version"]) = (is_ok.into(), VERSION.into());
    // A client that has gone needs no answer.
    let _ = stream.write_all(format!("{object}\n").as_bytes());
}

/// A request that names no guest is for all, and each one's answer stands under `guests`.
fn answer(Request { guest, action }: &Request, system: &System) -> CommandResult<Value> {
    let names = || Vec::from_iter(system.guests().map(|(name, _)| name)).join(", ");
    let is_one_of_many = system.guests().count() > 1;
    match (guest, action, system.guest(ONLY_GUEST)) {
        (Some(_), Action::Stop {}, _) => Err("stop ends the whole run; name no guest".into()),
        (Some(_), _, Some(_)) => Err("this run has one guest, which has no name".into()),
        (None, _, Some(only)) => carry_out(action, only),
        (Some(name), ..) => {
            let guest = system.guest(name);
            carry_out(
                action,
                guest
                    .ok_or_else(|| format!("there is no guest {name:?}; there are {}", names()))?,
            )
        }
        (None, Action::Restart {} | Action::Inject { .. }, _) if is_one_of_many => {
            Err(format!("say which guest with --guest: {}", names()).into())
        }
        (None, ..) => {
            let mut answers = Map::new();
            for (name, guest) in system.guests() {
                // A guest that has ended has no registers, but the others may.
                let answer = match carry_out(action, guest) {
                    Err(error) if is_one_of_many => json!({ "error": error.to_string() }),
                    answer => answer?,
                };
                answers.insert(name.into(), answer);
            }
            // The system is in the liveliest state that any of its guests is in.
            let has = |state: &&str| answers.values().any(|answer| answer["state"] == *state);
            let state = ["running", "waiting_for_peers", "paused", "ended"].into_iter().find(has);
            let mut all = json!({ "guests": answers });
            if let Some(state) = state {
                all["state"] = state.into();
            }
            Ok(all)
        }
    }
}

fn carry_out(action: &Action, guest: &Guest) -> CommandResult<Value> {
    match *action {
        Action::Status {} | Action::Stop {} => {}
        Action::Pause {} => guest.pause(),
        Action::Resume {} => guest.resume(),
        Action::Restart {} => guest.restart()?,
        Action::Inject { mailbox, channel, event, word } => match (event, word) {
            (EventKind::Data, None) => guest.inject(mailbox, Event::Data(channel))?,
            (EventKind::Data, Some(word)) => guest.inject_word(mailbox, channel, word)?,
            (EventKind::TxDone, None) => guest.inject(mailbox, Event::TxDone(channel))?,
            (EventKind::TxDone, Some(_)) => return Err("only a data event carries a word".into()),
        },
        Action::Counters {} => return Ok(json!(guest.stats())),
        Action::Registers {} => return registers(guest),
        Action::Vectors {} => return vectors(guest),
    }
    let state = match guest.state() {
        _ if *action == (Action::Stop {}) => "ended",
        State::WaitingForPeers => "waiting_for_peers",
        State::Paused => "paused",
        State::Ended(_) => "ended",
        _ => "running",
    };
    Ok(json!({ "state": state, "peers_attached": guest.peers_attached() }))
}

fn registers(guest: &Guest) -> CommandResult<Value> {
    let mailboxes = Vec::from_iter(guest.mailboxes()?.into_iter().map(|it| it.registers));
    // They go as text, since many JSON readers round a number past 53 bits.
    let hex = |(name, value): (&str, u64)| (name.to_owned(), format!("{value:#x}"));
    let vcpus = guest.vcpu_registers().into_iter().map(|all| all.into_iter().map(hex).collect());
    Ok(json!({ "mailboxes": mailboxes, "vcpus": Vec::<Value>::from_iter(vcpus) }))
}

fn vectors(guest: &Guest) -> CommandResult<Value> {
    let interrupts = |it: MailboxState| {
        json!({
            "bus_master": it.bus_master,
            "msix_enabled": it.msix_enabled,
            "function_masked": it.function_masked,
            "vectors": it.vectors,
        })
    };
    Ok(json!({ "mailboxes": Vec::from_iter(guest.mailboxes()?.into_iter().map(interrupts)) }))
}

//! `--control`: a socket that takes one JSON request a line, and answers each with one.

mod guest;
mod peer;
mod rpmsg;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tandem::{Error, ErrorKind, ONLY_GUEST, Outcome, StopToken, System};
use tandem_link::PrivateListener;
use tandem_os::{Role, Worker};

use crate::request::{self, Action, Request};
use crate::status::CommandResult;
use crate::{control_socket, stdio};
use guest::carry_out;
use peer::ScriptedPeer;
use rpmsg::ScriptedRpmsg;

const VERSION: u32 = 1;
const MAX_CLIENTS: usize = 64;

pub(super) struct ControlSocket(PrivateListener);

impl ControlSocket {
    pub(super) fn bind(path: &Path) -> Result<Self, Error> {
        control_socket::bind(path).map(Self)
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
    let (mut peer, mut rpmsg) = (ScriptedPeer::default(), ScriptedRpmsg::default());
    let mut stops_on_close = false;
    for request in request::read_all(stream) {
        let answered = request.as_ref().map_err(|why| why.as_str().into()).and_then(|request| {
            let scripted = peer.answer(request, system)?.or(rpmsg.answer(request, system)?);
            scripted.map_or_else(|| answer(request, system), Ok)
        });
        let accepted = request.ok().filter(|_| answered.is_ok());
        reply(stream, answered);
        // These come after the reply, since the process ends.
        match accepted.map(|it| it.action) {
            Some(Action::Stop {}) => token.stop(),
            Some(Action::Finish {}) => _ = system.finish(),
            Some(Action::StopOnClose {}) => stops_on_close = true,
            _ => {}
        }
    }
    if stops_on_close {
        token.stop();
    }
}

fn reply(mut stream: &UnixStream, answer: CommandResult<Value>) {
    let is_ok = answer.is_ok();
    let mut object = answer.unwrap_or_else(|error| {
        let kind = error.downcast_ref().map(Error::kind).and_then(|kind| match kind {
            ErrorKind::TimedOut => Some("timed_out"),
            ErrorKind::Ended => Some("ended"),
            ErrorKind::Finding => Some("finding"),
            _ => None,
        });
        json!({ "error": error.to_string(), "kind": kind })
    });
    (object["ok"], object["version"]) = (is_ok.into(), VERSION.into());
    // A client that has gone needs no answer.
    let _ = stream.write_all(format!("{object}\n").as_bytes());
}

/// A request that names no guest is for all, and each one's answer stands under `guests`.
fn answer(request: &Request, system: &System) -> CommandResult<Value> {
    let Request { guest, action, .. } = request;
    let names = || Vec::from_iter(system.guests().map(|(name, _)| name)).join(", ");
    let is_one_of_many = system.guests().count() > 1;
    match (guest, action, system.guest(ONLY_GUEST)) {
        (Some(_), Action::Stop {}, _) => Err("stop ends the whole run; name no guest".into()),
        (Some(_), Action::Finish {}, _) => Err("finish ends the whole run; name no guest".into()),
        (Some(_), Action::Checkpoint {} | Action::Restore {}, _) => {
            Err("a checkpoint holds the whole system; name no guest".into())
        }
        (None, Action::Checkpoint {}, _) => Ok(system.checkpoint().map(|()| json!({}))?),
        (None, Action::Restore {}, _) => Ok(system.restore().map(|()| json!({}))?),
        (Some(_), _, Some(_)) => Err("this run has one guest, which has no name".into()),
        (None, _, Some(only)) => carry_out(request, only),
        (Some(name), ..) => {
            let guest = system.guest(name);
            carry_out(
                request,
                guest
                    .ok_or_else(|| format!("there is no guest {name:?}; there are {}", names()))?,
            )
        }
        (None, ..) if is_one_of_many && needs_one_guest(action) => {
            Err(format!("say which guest with --guest: {}", names()).into())
        }
        (None, ..) => {
            let mut answers = Map::new();
            for (name, guest) in system.guests() {
                // A guest that has ended has no registers, but the others may.
                let answer = match carry_out(request, guest) {
                    Err(error) if is_one_of_many => json!({ "error": error.to_string() }),
                    answer => answer?,
                };
                answers.insert(name.into(), answer);
            }
            // The system is in the liveliest state that any of its guests is in.
            let has = |state: &&str| answers.values().any(|answer| answer["state"] == *state);
            let state = ["running", "waiting_for_peers", "paused", "ended"].into_iter().find(has);
            let mut all = json!({ "guests": answers, "judged": system.has_judged_member() });
            if let Some(state) = state {
                all["state"] = state.into();
            }
            Ok(all)
        }
    }
}

fn needs_one_guest(action: &Action) -> bool {
    use Action::{Check, Console, Inject, ReadMemory, Restart, Run, Type, WriteMemory};
    matches!(
        action,
        Restart {}
            | Check {}
            | Inject { .. }
            | Run { .. }
            | Console { .. }
            | Type { .. }
            | ReadMemory { .. }
            | WriteMemory { .. }
    )
}

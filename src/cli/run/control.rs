//! `--control`: a socket that takes one JSON request a line, and answers each with one.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tandem::{Event, State, Vm};
use tandem_link::PrivateListener;
use tandem_os::{Role, Worker};

use crate::request::{self, EventKind, Request};
use crate::status::{CommandResult, Verdict};
use crate::stdio;
use crate::supervision::Reporter;

const VERSION: u32 = 1;
const MAX_CLIENTS: usize = 64;

pub struct ControlSocket(PrivateListener);

impl ControlSocket {
    pub fn bind(path: &Path) -> Result<Self, String> {
        PrivateListener::bind(path)
            .map(Self)
            .map_err(|error| format!("control socket {}: {error}", path.display()))
    }

    /// Dropping the worker removes the socket.
    pub fn serve(self, vm: Arc<Vm>, reporter: Reporter) -> Result<Worker, String> {
        let clients = Arc::new(());
        let worker = Worker::spawn("tandem-control", Role::Process, move |stop| {
            let failed =
                |error| reporter.interrupt(Verdict::failed(format!("control socket: {error}")));
            while let Ok(Some(stream)) = self.0.accept(stop).map_err(failed) {
                if Arc::strong_count(&clients) > MAX_CLIENTS {
                    reply(
                        &stream,
                        Err(format!("{MAX_CLIENTS} clients are connected already").into()),
                    );
                    continue;
                }
                let (vm, reporter, client) = (vm.clone(), reporter.clone(), clients.clone());
                // Without a thread, the client meets the end of the file.
                let _ = stdio::spawn("client", move || {
                    converse(&stream, &vm, &reporter);
                    drop(client);
                });
            }
        });
        worker.map_err(|error| format!("cannot start the control socket's thread: {error}"))
    }
}

fn converse(stream: &UnixStream, vm: &Vm, reporter: &Reporter) {
    for request in request::read_all(stream) {
        let is_stop = request == Ok(Request::Stop {});
        reply(stream, request.map_err(Box::from).and_then(|request| answer(&request, vm)));
        // After the reply, since the process ends.
        if is_stop {
            reporter.interrupt(Verdict::stopped());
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

fn answer(request: &Request, vm: &Vm) -> CommandResult<Value> {
    match *request {
        Request::Status {} | Request::Stop {} => {}
        Request::Pause {} => vm.pause(),
        Request::Resume {} => vm.resume(),
        Request::Inject { mailbox, channel, event, word } => match (event, word) {
            (EventKind::Data, None) => vm.inject(mailbox, Event::Data(channel))?,
            (EventKind::Data, Some(word)) => vm.inject_word(mailbox, channel, word)?,
            (EventKind::TxDone, None) => vm.inject(mailbox, Event::TxDone(channel))?,
            (EventKind::TxDone, Some(_)) => return Err("only a data event carries a word".into()),
        },
        Request::Counters {} => return Ok(json!(vm.stats())),
        Request::Registers {} => {
            let mailboxes: Vec<_> =
                vm.mailboxes()?.into_iter().map(|mailbox| mailbox.registers).collect();
            // As text, since many JSON readers round a number past 53 bits.
            let hex = |(name, value): (&str, u64)| (name.to_owned(), format!("{value:#x}"));
            let vcpus =
                vm.vcpu_registers().into_iter().map(|all| all.into_iter().map(hex).collect());
            return Ok(json!({ "mailboxes": mailboxes, "vcpus": Vec::<Value>::from_iter(vcpus) }));
        }
        Request::Vectors {} => {
            let interrupts = |it: tandem::MailboxState| {
                json!({
                    "bus_master": it.bus_master,
                    "msix_enabled": it.msix_enabled,
                    "function_masked": it.function_masked,
                    "vectors": it.vectors,
                })
            };
            return Ok(
                json!({ "mailboxes": Vec::from_iter(vm.mailboxes()?.into_iter().map(interrupts)) }),
            );
        }
    }
    let state = match vm.state() {
        _ if *request == (Request::Stop {}) => "ended",
        State::WaitingForPeers => "waiting_for_peers",
        State::Paused => "paused",
        State::Ended(_) => "ended",
        _ => "running",
    };
    let peers: Vec<_> = vm.stats().mailboxes.iter().map(|mailbox| mailbox.peer_attached).collect();
    Ok(json!({ "state": state, "peers_attached": peers }))
}

//! The requests that are for one guest.

use std::os::unix::process::ExitStatusExt;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use serde_json::{Value, json};
use tandem::{Error, Guest, MailboxState, State};

use super::peer::event_of;
use crate::request::{Action, EventKind, Request};
use crate::status::CommandResult;

const LONGEST_READ: usize = 1 << 20;

pub(super) fn carry_out(request: &Request, guest: &Guest) -> CommandResult<Value> {
    let (action, timeout) = (&request.action, request.timeout());
    match *action {
        Action::Pause {} => guest.pause(),
        Action::Resume {} => guest.resume(),
        Action::Restart {} => guest.restart()?,
        Action::Inject { mailbox, channel, event, word } => match (event, word) {
            (_, None) => guest.inject(mailbox, event_of(event, channel))?,
            (EventKind::Data, Some(word)) => guest.inject_word(mailbox, channel, word)?,
            (EventKind::TxDone, Some(_)) => return Err("only a data event carries a word".into()),
        },
        Action::Counters {} => return Ok(json!(guest.stats())),
        Action::Registers {} => return registers(guest),
        Action::Vectors {} => return vectors(guest),
        Action::Ready {} => guest.wait_ready(timeout)?,
        Action::Check {} => guest.check_as_at_end(timeout)?,
        Action::Wait {} => {
            let outcome = guest.wait_timeout(timeout);
            let outcome = outcome.ok_or_else(|| Error::timed_out(timeout, "the guest to end"))?;
            return Ok(json!({ "outcome": outcome.name(), "exit_status": outcome.exit_status() }));
        }
        Action::Run { ref line } => {
            let output = guest.run(line, timeout)?;
            return Ok(json!({
                "status": output.status.code(),
                "signal": output.status.signal(),
                "stdout": BASE64.encode(output.stdout),
                "stderr": BASE64.encode(output.stderr),
            }));
        }
        Action::Findings {} => {
            return Ok(json!({ "findings": guest.findings(), "tests": guest.test_results() }));
        }
        Action::Console { since } => {
            let (bytes, end) = guest.console_since(since, timeout)?;
            return Ok(json!({ "data": BASE64.encode(bytes), "end": end }));
        }
        Action::Type { ref text } => guest.type_text(text)?,
        Action::ReadMemory { length, .. } if length > LONGEST_READ => {
            return Err(format!("a read has at most {LONGEST_READ} bytes").into());
        }
        Action::ReadMemory { offset, length, mailbox } => {
            let mut bytes = vec![0; length];
            guest.read_memory(mailbox, offset, &mut bytes)?;
            return Ok(json!({ "data": BASE64.encode(bytes) }));
        }
        Action::WriteMemory { offset, ref data, mailbox } => {
            let bytes =
                BASE64.decode(data).map_err(|why| format!("the data is not base64: {why}"))?;
            guest.write_memory(mailbox, offset, &bytes)?;
        }
        _ => {}
    }
    let state = match guest.state() {
        _ if *action == (Action::Stop {}) => "ended",
        State::WaitingForPeers => "waiting_for_peers",
        State::Paused => "paused",
        State::Ended(_) => "ended",
        _ => "running",
    };
    let mut answer = json!({ "state": state, "peers_attached": guest.peers_attached() });
    if guest.has_agent() {
        answer["takes_commands"] = true.into();
    }
    Ok(answer)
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

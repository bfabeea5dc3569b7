//! A connection that stands in for the other processor on a scripted link.

use serde_json::{Value, json};
use tandem::{Event, HostPeer, System};

use crate::request::{Action, EventKind, Request};
use crate::status::CommandResult;

/// It leaves its link when the connection closes.
#[derive(Default)]
pub(super) struct ScriptedPeer(Option<HostPeer>);

impl ScriptedPeer {
    /// `None` for a request that is not a peer's.
    pub(super) fn answer(
        &mut self,
        request: &Request,
        system: &System,
    ) -> CommandResult<Option<Value>> {
        let joined = self.0.as_ref().ok_or("this connection has joined no link");
        match request.action {
            Action::Join { .. } if joined.is_ok() => {
                return Err("this connection is on a link already".into());
            }
            Action::Join { ref link } => {
                let missing = || {
                    format!("there is no link {link:?} with `scripted = true` that is a mailbox")
                };
                self.0 = Some(HostPeer::join(system.link(link).ok_or_else(missing)?)?);
            }
            Action::Leave {} => self.0 = None,
            Action::Send { channel, word } => joined?.send(channel, word)?,
            Action::Signal { channel, event } => joined?.signal(event_of(event, channel))?,
            Action::Await { channel, event } => {
                joined?.wait(event_of(event, channel), request.timeout())?
            }
            Action::Receive { channel } => {
                return Ok(Some(json!({ "word": joined?.receive(channel, request.timeout())? })));
            }
            Action::Peek { channel } => {
                let peer = joined?;
                return Ok(Some(
                    json!({ "word": peer.word(channel)?, "attachments": peer.attachments() }),
                ));
            }
            _ => return Ok(None),
        }
        Ok(Some(json!({})))
    }
}

pub(super) fn event_of(kind: EventKind, channel: usize) -> Event {
    match kind {
        EventKind::Data => Event::Data(channel),
        EventKind::TxDone => Event::TxDone(channel),
    }
}

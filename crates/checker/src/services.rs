//! The services that have been announced on a link, by which messages are put into words.

use std::collections::BTreeMap;

use tandem_rpmsg::{Announcement, Message, NAME_SERVICE};

const MOST_SERVICES: usize = 1024;

/// The name of the service at each address.
#[derive(Clone, Default)]
pub(crate) struct Services(BTreeMap<u32, String>);

impl Services {
    /// Remembers the service, if `message` announces one.
    pub(crate) fn see(&mut self, message: &Message) {
        if let Some(service) = Announcement::from_message(message)
            && self.0.len() < MOST_SERVICES
        {
            self.0.insert(service.address, service.name.escape_ascii().to_string());
        }
    }

    pub(crate) fn describe(&self, message: &Message) -> String {
        if let Some(Announcement { name, address, is_withdrawn }) =
            Announcement::from_message(message)
        {
            let verb = if is_withdrawn { "withdraw" } else { "announce" };
            return format!("{verb} {} at {address:#x}", name.escape_ascii());
        }
        let endpoint = |address| match self.0.get(&address) {
            Some(name) => format!("{address:#x} ({name})"),
            None if address == NAME_SERVICE => "the name service".into(),
            None => format!("{address:#x}"),
        };
        let (data, [from, to]) =
            (message.data(), [message.source, message.destination].map(endpoint));
        let (start, more) = data.split_at_checked(32).unwrap_or((data, &[]));
        format!(
            "{from} -> {to}, {} bytes \"{}\"{}",
            data.len(),
            start.escape_ascii(),
            if more.is_empty() { "" } else { "..." }
        )
    }
}

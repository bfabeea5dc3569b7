//! Looking into a running guest, and poking it.

use std::collections::BTreeMap;

use crate::{Error, ErrorKind, Event, MailboxState, Vm};

impl Vm {
    /// The registers and vectors of each mailbox. Looking changes nothing. Fails once the guest
    /// has ended.
    pub fn mailboxes(&self) -> Result<Vec<MailboxState>, Error> {
        self.machine
            .with_mailboxes(|all| all.iter().map(|mailbox| mailbox.inspect()).collect())
            .ok_or_else(ended)
    }

    /// Each vCPU's general and control registers by name, such as `"rip"`. The guest is held for a
    /// moment. A vCPU that is waiting in a device has none, and a guest that does not run has no vCPUs.
    pub fn vcpu_registers(&self) -> Vec<BTreeMap<&'static str, u64>> {
        self.machine.registers().into_iter().map(BTreeMap::from_iter).collect()
    }

    /// Makes the `mailbox`th mailbox receive `event` as if its peer had signalled it.
    pub fn inject(&self, mailbox: usize, event: Event) -> Result<(), Error> {
        self.end_of(mailbox)?.incoming(event.checked()?).raise();
        Ok(())
    }

    /// Injects DATA with a word. Fails while a peer is attached, since the word is the peer's to write.
    pub fn inject_word(&self, mailbox: usize, channel: usize, word: u32) -> Result<(), Error> {
        Event::Data(channel).checked()?;
        if !self.end_of(mailbox)?.forge_peer_word(channel, word) {
            return Err(Error::new(
                ErrorKind::Config,
                "cannot inject a word while a peer is attached",
            ));
        }
        self.inject(mailbox, Event::Data(channel))
    }

    fn end_of(&self, mailbox: usize) -> Result<std::sync::Arc<tandem_link::End>, Error> {
        let found = self
            .machine
            .with_mailboxes(|all| all.get(mailbox).map(|it| it.end().clone()).ok_or(all.len()));
        found.ok_or_else(ended)?.map_err(|count| {
            Error::new(
                ErrorKind::Config,
                format!("there is no mailbox {mailbox}: the guest has {count}"),
            )
        })
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::Ended, "the guest has ended")
}

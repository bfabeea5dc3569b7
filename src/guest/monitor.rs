//! Looking into a running guest, and poking it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tandem_devices::mailbox::MailboxState;
use tandem_link::End;
use tandem_machine::Boot;
use tandem_spec::{Error, ErrorKind};

use super::Guest;
use crate::event::Event;
use crate::link::memory_range;

impl Guest {
    /// The registers and vectors of each mailbox. Looking changes nothing. Fails once the guest
    /// has ended.
    pub fn mailboxes(&self) -> Result<Vec<MailboxState>, Error> {
        self.with_boot(|boot| boot.mailboxes().iter().map(|mailbox| mailbox.inspect()).collect())
    }

    /// Whether each mailbox has a peer, or had one when the guest ended. Unlike
    /// [`stats`](Self::stats), this takes no longer for a guest with much RAM.
    pub fn peers_attached(&self) -> Vec<bool> {
        let current = self.shared.current.lock();
        let counters =
            current.boot.as_ref().map_or_else(|| current.earlier.clone(), Boot::counters);
        counters.mailboxes.iter().map(|mailbox| mailbox.peer_attached).collect()
    }

    /// Each vCPU's general and control registers by name, such as `"rip"`. Each vCPU stops for a
    /// moment. One that waits for the console's reader has none, unless the guest is paused. A
    /// guest that does not run has no vCPUs.
    pub fn vcpu_registers(&self) -> Vec<BTreeMap<&'static str, u64>> {
        let vcpus = self.with_boot(Boot::vcpus).unwrap_or_default();
        vcpus.iter().map(|vcpu| vcpu.iter().flat_map(|it| it.registers.named()).collect()).collect()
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

    /// Fills `into` from the `mailbox`th mailbox's shared memory at `offset`.
    pub fn read_memory(&self, mailbox: usize, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        memory_range(self.end_of(mailbox)?.memory(), offset, into.len())?.copy_to(into);
        Ok(())
    }

    /// Copies `bytes` into that memory at `offset`.
    pub fn write_memory(&self, mailbox: usize, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        memory_range(self.end_of(mailbox)?.memory(), offset, bytes.len())?.copy_from(bytes);
        Ok(())
    }

    fn end_of(&self, mailbox: usize) -> Result<Arc<End>, Error> {
        self.with_boot(|boot| match boot.mailboxes().get(mailbox) {
            Some(device) => Ok(device.end().clone()),
            None => {
                let count = boot.mailboxes().len();
                Err(Error::config(format!("there is no mailbox {mailbox}: the guest has {count}")))
            }
        })?
    }

    fn with_boot<T>(&self, look: impl FnOnce(&Boot) -> T) -> Result<T, Error> {
        self.shared.current.lock().get().map(look)
    }
}

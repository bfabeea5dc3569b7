//! The remote side of rpmsg. An endpoint is only an address; Linux keeps those below 1024 for fixed uses.

use core::time::Duration;

use tandem_rpmsg::{Announcement, Bus, CHANNEL, Layout, Memory, RESOURCE_TABLE, Role};
pub use tandem_rpmsg::{Error, LARGEST_MESSAGE, Message};

use crate::interrupts;
use crate::mailbox::Mailbox;

/// Linux finds it by its section, and writes to it. Rust never reads it.
#[unsafe(link_section = ".resource_table")]
#[used]
static mut TABLE: [u32; RESOURCE_TABLE.len()] = RESOURCE_TABLE;

/// The remote, whether Linux has loaded this firmware or attaches to it.
pub struct Rpmsg<'a> {
    mailbox: &'a Mailbox,
    bus: Bus,
    services: &'a [(&'a str, u32)],
    announced: usize,
}

impl<'a> Rpmsg<'a> {
    /// `services` are names with their addresses. The host hears of them during the first call that
    /// waits, and again whenever it starts anew.
    pub fn open(mailbox: &'a Mailbox, services: &'a [(&'a str, u32)]) -> Result<Self, Error> {
        let memory = mailbox.memory();
        let layout = if mailbox.is_remote() {
            Layout::Loaded((&raw const TABLE).addr())
        } else {
            Layout::Published
        };
        // SAFETY: the BAR stays mapped. On a remote processor it also holds our own variables, but
        // the host that names the buffers there has loaded this very code, and can change it anyway.
        let memory = unsafe { Memory::new(memory.cast(), memory.len()) }?;
        Ok(Self { mailbox, bus: Bus::new(memory, Role::Remote, layout)?, services, announced: 0 })
    }

    /// Waits for the host and for a free buffer. Returns false at the timeout.
    pub fn send(
        &mut self,
        source: u32,
        destination: u32,
        data: &[u8],
        timeout: Duration,
    ) -> Result<bool, Error> {
        let message = Message::new(source, destination, data)?;
        // A service's first message must not overtake its announcement.
        let send = |it: &mut Self| Ok((it.keep_up()? && it.bus.try_send(&message)?).then_some(()));
        self.wait(timeout, send).map(|sent| sent.is_some())
    }

    /// Waits for the next message, to any endpoint. Returns `None` at the timeout.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Message>, Error> {
        self.wait(timeout, |it| it.keep_up().and_then(|_| it.bus.try_receive()))
    }

    fn wait<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let attempt = || {
            let result = attempt(self);
            if self.bus.take_kick() {
                self.mailbox.ring(CHANNEL);
            }
            result.transpose()
        };
        interrupts::wait(timeout, attempt).transpose()
    }

    /// Follows the host, and says whether it knows of all our services.
    fn keep_up(&mut self) -> Result<bool, Error> {
        if self.bus.poll()? {
            self.announced = 0;
        }
        while let Some(&(name, address)) = self.services.get(self.announced) {
            let announcement = Announcement { name: name.as_bytes(), address, is_withdrawn: false };
            if !self.bus.try_send(&announcement.to_message()?)? {
                return Ok(false);
            }
            self.announced += 1;
        }
        Ok(true)
    }
}

//! The mailbox: a PCI function on one end of a link. docs/mailbox.md is its contract.

mod inbox;
mod layout;
mod outbox;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tandem_link::{CHANNELS, End, Event, Peer, Signal};

use crate::bus::aligned_word;
use crate::host::{EventLoop, Host, Result, Shutdown};
use crate::pci::{Control, Description, Function};
use inbox::{Inbox, LINK_CHANGE, bit, by_channel, every};
use layout::{DOORBELL_BAR, MEMORY_BAR, MSIX_BAR, PORT_DOORBELL_BAR, REGISTER_BAR, Register};
use outbox::Outbox;

/// The way that interrupts take at one end of a link. Any two modes work together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Sending and receiving both pass through the VMM. The device has one MSI-X vector.
    Simple = 1,
    /// Sending passes through the VMM; receiving stays in the kernel (irqfd).
    Receive = 2,
    /// Both stay in the kernel (ioeventfd and irqfd).
    #[default]
    Both = 3,
}

impl Mode {
    fn sends_directly(self) -> bool {
        self == Self::Both
    }

    fn receives_directly(self) -> bool {
        self != Self::Simple
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simple => "simple",
            Self::Receive => "receive",
            Self::Both => "both",
        })
    }
}

impl FromStr for Mode {
    type Err = String;

    /// Takes the numbers and the spelling of the QEMU design too.
    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "simple" | "1" => Ok(Self::Simple),
            "receive" | "recieve" | "2" => Ok(Self::Receive),
            "both" | "3" => Ok(Self::Both),
            _ => Err(format!("no mode is called {text:?}; use simple, receive or both")),
        }
    }
}

/// The counters of one mailbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MailboxStats {
    /// This end's mode.
    pub mode: Mode,
    /// This end's side, 0 or 1.
    pub side: usize,
    /// The size of the shared memory in bytes.
    pub shm_bytes: u64,
    /// Whether a peer is attached.
    pub peer_attached: bool,
    /// How many times one has attached.
    pub peer_attachments: u64,
    /// Events that went out through the VMM, not through an ioeventfd.
    pub signals_sent_by_vmm: u64,
    /// Events that came in through the VMM, not through an irqfd.
    pub signals_received_by_vmm: u64,
    /// In [`Mode::Both`], the channels whose DATA register exits to the VMM because it has
    /// carried a word other than 1.
    pub channels_on_exit_path: Vec<usize>,
}

struct State {
    inbox: Inbox,
    outbox: Outbox,
}

/// The device.
pub struct Mailbox {
    host: Arc<dyn Host>,
    end: Arc<End>,
    mode: Mode,
    state: Mutex<State>,
}

impl Mailbox {
    /// A mailbox that follows `end` for as long as that is on its link.
    pub fn new(
        host: Arc<dyn Host>,
        event_loop: &mut dyn EventLoop,
        end: Arc<End>,
        mode: Mode,
    ) -> Result<Arc<Self>> {
        let state = Mutex::new(State {
            inbox: Inbox::new(host.clone(), &end, mode.receives_directly())?,
            outbox: Outbox::new(host.clone(), &end, mode.sends_directly()),
        });
        let mailbox = Arc::new(Self { host, end, mode, state });
        for event in Event::all().filter(|_| !mode.receives_directly()) {
            let (signal, mailbox) = (mailbox.end.incoming(event).clone(), mailbox.clone());
            let collect = move || mailbox.state.lock().inbox.collect(bit(event));
            event_loop.watch(signal, Box::new(collect))?;
        }
        let observer = mailbox.clone();
        mailbox.end.observe(move |change| {
            if let Err(error) = change.map_err(Box::from).and_then(|p| Ok(observer.follow(p)?)) {
                observer.host.shut_down(Shutdown::Failed(error));
            }
        });
        Ok(mailbox)
    }

    /// The counters so far.
    pub fn stats(&self) -> MailboxStats {
        let State { inbox, outbox } = &*self.state.lock();
        MailboxStats {
            mode: self.mode,
            side: self.end.side().index(),
            shm_bytes: self.end.memory().size(),
            peer_attached: outbox.peer().attached,
            peer_attachments: outbox.peer().attachments,
            signals_sent_by_vmm: outbox.sent,
            signals_received_by_vmm: inbox.received,
            channels_on_exit_path: outbox.fallen_back(),
        }
    }

    /// Under one lock, so a guest that sees the new LINK reaches the new peer.
    fn follow(&self, peer: &Peer) -> Result {
        let State { inbox, outbox } = &mut *self.state.lock();
        outbox.set_peer(peer)?;
        if peer.attachments > 0 {
            inbox.announce_link_change();
        }
        Ok(())
    }

    /// The register's value, and the signal that reading it sends.
    fn read_register(&self, register: Register) -> (u32, Option<Arc<Signal>>) {
        let State { inbox, outbox } = &mut *self.state.lock();
        let value = match register {
            Register::Config => {
                let fields = [CHANNELS, self.mode as usize, self.end.side().index(), 0];
                u32::from_le_bytes(fields.map(|field| field.to_le_bytes()[0]))
            }
            Register::Status => by_channel(Event::Data, inbox.waiting(every(Event::Data))),
            Register::Enable => inbox.enable(),
            Register::Link => {
                inbox.consume(LINK_CHANGE);
                let [low, high, ..] = outbox.peer().attachments.to_le_bytes();
                u32::from_le_bytes([outbox.peer().attached.into(), 0, low, high])
            }
            Register::TxDone => by_channel(Event::TxDone, inbox.consume(every(Event::TxDone))),
            Register::Data(channel) => {
                inbox.consume(bit(Event::Data(channel)));
                return (self.end.peer_word(channel), Some(outbox.send(Event::TxDone(channel))));
            }
            Register::Ack(_) => u32::MAX,
        };
        (value, None)
    }

    /// The event that the write signals.
    fn write_register(&self, register: Register, value: u32) -> Result<Option<Event>> {
        match register {
            Register::Enable => self.state.lock().inbox.set_enable(value).map(|()| None),
            Register::Data(channel) => {
                let mut state = self.state.lock();
                state.outbox.prepare_for(channel, value)?;
                self.end.store_word(channel, value);
                Ok(Some(Event::Data(channel)))
            }
            Register::Ack(channel) => Ok(Some(Event::TxDone(channel))),
            Register::Config | Register::Status | Register::Link | Register::TxDone => Ok(None),
        }
    }

    fn ring(&self, event: Event) {
        let mut state = self.state.lock();
        if let Event::TxDone(channel) = event {
            state.inbox.clear_status(bit(Event::Data(channel)));
        }
        let signal = state.outbox.send(event);
        drop(state);
        signal.raise();
    }
}

impl Function for Mailbox {
    fn describe(&self) -> Description {
        layout::description(self.end.memory().size(), Inbox::vectors(self.mode.receives_directly()))
    }

    fn set_control(&self, control: Control) -> Result {
        self.state.lock().inbox.change_msix(|msix| msix.control = control)
    }

    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result {
        let old = self.state.lock().outbox.place_bar(bar, address)?;
        match (bar, old, address) {
            (MEMORY_BAR, _, Some(new)) => self.host.map(new, self.end.memory()),
            (MEMORY_BAR, Some(old), None) => self.host.unmap(old),
            _ => Ok(()),
        }
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result {
        match (bar, aligned_word(offset, data).and(Register::at(offset))) {
            (MSIX_BAR, _) => self.state.lock().inbox.read_msix(offset, data),
            (REGISTER_BAR, Some(register)) => {
                let (value, signal) = self.read_register(register);
                data.copy_from_slice(&value.to_le_bytes());
                signal.inspect(|signal| signal.raise());
            }
            _ => {}
        }
        Ok(())
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result {
        let event = match (bar, aligned_word(offset, data)) {
            (DOORBELL_BAR | PORT_DOORBELL_BAR, Some(_)) => layout::doorbell_at(offset),
            (REGISTER_BAR, Some(value)) => match Register::at(offset) {
                Some(register) => self.write_register(register, value)?,
                None => None,
            },
            (MSIX_BAR, _) => return self.state.lock().inbox.change_msix(|m| m.write(offset, data)),
            _ => None,
        };
        event.inspect(|&event| self.ring(event));
        Ok(())
    }
}

//! The mailbox: a PCI function on one end of a link. docs/mailbox.md is its contract.

mod inbox;
mod inspect;
mod layout;
mod outbox;
mod remote;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tandem_link::{CHANNELS, End, Event, LinkChange, Peer};
use tandem_os::EventFlag;
use tandem_spec::{Error, ErrorKind, Mode, Outcome};

use crate::bus::aligned_word;
use crate::delivery::Delivery;
use crate::host::{EventLoop, Host, Result, move_memory};
use crate::lifecycle::{Lifecycle, Snapshot};
use crate::observer::Observers;
use crate::pci::{Control, Description, Function, MsixTable};
pub use inbox::MailboxSnapshot;
use inbox::{Inbox, LINK_CHANGE, bit, by_channel, every};
pub use inspect::{MailboxRegisters, MailboxState, MailboxStats};
pub use layout::{DOORBELL_BAR, MSIX_BAR, PLAIN_WORD, PORT_DOORBELL_BAR, WORD_PAGE};
use layout::{MEMORY_BAR, REGISTER_BAR, Register};
use outbox::Outbox;
pub use remote::{RemoteEntry, RemoteProcessor, RemoteRole, RemoteState};

struct State {
    inbox: Inbox,
    outbox: Outbox,
}

/// The device.
pub struct Mailbox {
    host: Arc<dyn Host>,
    end: Arc<End>,
    mode: Mode,
    role: RemoteRole,
    observers: Observers,
    state: Mutex<State>,
}

impl Mailbox {
    /// Creates a mailbox that tracks the peer of `end`, until the end stops observing or leaves its
    /// link.
    pub fn new(
        host: Arc<dyn Host>,
        event_loop: &dyn EventLoop,
        end: Arc<End>,
        mode: Mode,
        role: RemoteRole,
        observers: Observers,
    ) -> Result<Arc<Self>> {
        let delivery = Delivery::choose(mode, !observers.is_empty());
        let inbox = Inbox::new(host.clone(), mode, delivery.receive, &observers)?;
        let outbox = Outbox::new(host.clone(), &end, delivery.send, observers.clone());
        let mailbox = Arc::new(Self {
            host,
            end,
            mode,
            role,
            observers,
            state: Mutex::new(State { inbox, outbox }),
        });
        let this = mailbox.clone();
        let on_signal = move |source| this.state.lock().inbox.vectors.on_signal(source);
        mailbox.state.lock().inbox.connect(&mailbox.end, event_loop, on_signal)?;
        let this = Arc::downgrade(&mailbox);
        let on_alarm =
            move || _ = this.upgrade().map(|it| it.state.lock().inbox.vectors.on_alarm());
        mailbox.state.lock().inbox.vectors.allow_faults(event_loop, on_alarm)?;
        let observer = mailbox.clone();
        mailbox.end.observe(move |change| {
            if let Err(error) = observer.handle_link_change(change) {
                observer.host.shut_down(Outcome::Failed(error));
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
            signals_received_by_vmm: inbox.received(),
            channels_on_exit_path: outbox.channels_on_exit_path(),
        }
    }

    /// The registers and vectors as they are now.
    pub fn inspect(&self) -> MailboxState {
        let State { inbox, outbox } = &mut *self.state.lock();
        let waiting = inbox.waiting(every(Event::Data) | every(Event::TxDone));
        let registers = MailboxRegisters {
            cfg: self.config_register(),
            istatus: by_channel(Event::Data, waiting),
            ien: inbox.enable(),
            link: link_register(outbox.peer()),
            txdone: by_channel(Event::TxDone, waiting),
            data: (0..CHANNELS).map(|channel| self.end.peer_word(channel)).collect(),
            sent: (0..CHANNELS).map(|channel| self.end.own_word(channel)).collect(),
        };
        let Control { bus_master, msix_enabled, function_masked, .. } =
            inbox.vectors.msix().control;
        MailboxState {
            registers,
            bus_master,
            msix_enabled,
            function_masked,
            vectors: inbox.vectors.states(),
        }
    }

    /// The end of the link that this mailbox is on.
    pub fn end(&self) -> &Arc<End> {
        &self.end
    }

    fn config_register(&self) -> u32 {
        let fields = [CHANNELS, self.mode as usize, self.end.side().index(), 0];
        u32::from_le_bytes(fields.map(|field| field.to_le_bytes()[0]))
    }

    /// LINK and the ioeventfds change under one lock, so a guest that reads the new LINK is sure to
    /// signal the new peer.
    fn handle_link_change(&self, change: LinkChange) -> std::result::Result<(), Error> {
        let State { inbox, outbox } = &mut *self.state.lock();
        match change {
            LinkChange::Peer(peer) => {
                inbox.vectors.end_delays();
                outbox.set_peer(peer)?;
                if peer.attachments > 0 {
                    inbox.announce_link_change();
                }
            }
            LinkChange::PeerRestarting => inbox.vectors.discard(!LINK_CHANGE),
            LinkChange::Failed(error) => return Err(Error::from_cause(ErrorKind::Host, error)),
        }
        Ok(())
    }

    /// Observers must hear of each signal that has come before they hear of the guest's next access.
    /// The event loop may lag behind a guest that has learnt of it in another way.
    fn lock_for_guest(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if !self.observers.is_empty() {
            state.inbox.vectors.collect(!LINK_CHANGE);
        }
        state
    }

    /// Returns the register's value and, if the read signals the peer, the eventfd to raise.
    fn read_register(&self, register: Register) -> (u32, Option<Arc<EventFlag>>) {
        let mut state = self.lock_for_guest();
        let State { inbox, outbox } = &mut *state;
        let value = match register {
            Register::Config => self.config_register(),
            Register::Status => by_channel(Event::Data, inbox.waiting(every(Event::Data))),
            Register::Enable => inbox.enable(),
            Register::Link => {
                inbox.consume(LINK_CHANGE);
                let (value, attachments) =
                    (link_register(outbox.peer()), outbox.peer().attachments);
                if !outbox.peer().attached {
                    // Release our lock first: the end holds its own while it calls
                    // `handle_link_change`, which takes ours.
                    drop(state);
                    self.end.see_departure(attachments);
                }
                value
            }
            Register::TxDone => by_channel(Event::TxDone, inbox.consume(every(Event::TxDone))),
            Register::Data(channel) => {
                inbox.consume(bit(Event::Data(channel)));
                let word = self.end.peer_word(channel);
                return (word, Some(outbox.send(Event::TxDone(channel), Some(word))));
            }
            Register::Ack(_) => u32::MAX,
        };
        (value, None)
    }

    /// Returns false if the register cannot be written.
    fn write_register(&self, register: Register, value: u32) -> Result<bool> {
        match register {
            Register::Enable => self.state.lock().inbox.set_enable(value)?,
            Register::Data(channel) => {
                let mut state = self.state.lock();
                state.outbox.prepare_for(channel, value)?;
                self.end.store_word(channel, value);
                drop(state);
                self.ring(Event::Data(channel), Some(value));
            }
            Register::Ack(channel) => self.ring(Event::TxDone(channel), None),
            Register::Config | Register::Status | Register::Link | Register::TxDone => {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns false if no register at `offset` can be written.
    fn write_remote_register(&self, offset: u64, value: u32) -> bool {
        if self.role.is_entry(offset) {
            self.state.lock().inbox.remote_entry = value;
            return true;
        }
        let entry = self.state.lock().inbox.remote_entry;
        self.role.write(offset, value, entry)
    }

    fn read_word(&self, (side, channel): (usize, usize)) -> Result<u32> {
        let is_own = side == self.end.side().index();
        let word = if is_own { self.end.own_word(channel) } else { self.end.peer_word(channel) };
        let taken = (!is_own).then_some((Event::TxDone(channel), word));
        self.state.lock().outbox.use_word_page(&self.end, taken).map(|()| word)
    }

    /// Returns false for a word of the other side.
    fn write_word(&self, (side, channel): (usize, usize), word: u32) -> Result<bool> {
        let is_own = side == self.end.side().index();
        if is_own {
            self.state
                .lock()
                .outbox
                .use_word_page(&self.end, Some((Event::Data(channel), word)))?;
            self.end.store_word(channel, word);
        }
        Ok(is_own)
    }

    fn ring(&self, event: Event, word: Option<u32>) {
        let mut state = self.lock_for_guest();
        if let Event::TxDone(channel) = event {
            state.inbox.acknowledge(channel);
        }
        let signal = state.outbox.send(event, word);
        drop(state);
        signal.raise();
    }
}

fn link_register(peer: &Peer) -> u32 {
    let [low, high, ..] = peer.attachments.to_le_bytes();
    u32::from_le_bytes([peer.attached.into(), 0, low, high])
}

impl Lifecycle for Mailbox {
    fn reset(&self) -> Result {
        self.state.lock().inbox.reset()
    }

    fn quiesce(&self) -> Result {
        self.state.lock().inbox.vectors.set_quiesced(true)
    }

    fn resume(&self) -> Result {
        self.state.lock().inbox.vectors.set_quiesced(false)
    }
}

impl Snapshot for Mailbox {
    type State = MailboxSnapshot;

    fn save(&self) -> MailboxSnapshot {
        self.state.lock().inbox.save()
    }

    /// The link's words must have been restored.
    fn restore(&self, saved: &MailboxSnapshot) -> Result {
        let State { inbox, outbox } = &mut *self.state.lock();
        outbox.follow_words(&self.end)?;
        inbox.restore(saved)
    }
}

impl Function for Mailbox {
    fn describe(&self) -> Description {
        layout::description(self.end.memory().size(), layout::vector_count(self.mode))
    }

    fn set_control(&self, control: Control) -> Result {
        self.state.lock().inbox.vectors.change(|msix| msix.control = control)
    }

    fn place_bar(&self, bar: usize, address: Option<u64>) -> Result {
        let old = self.state.lock().outbox.place_bar(bar, address)?;
        if bar == MEMORY_BAR {
            move_memory(&*self.host, self.end.memory(), old, address)
        } else {
            Ok(())
        }
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) -> Result {
        match (bar, aligned_word(offset, data).and(Register::at(offset))) {
            (MSIX_BAR, _) => self.state.lock().inbox.vectors.read(offset, data),
            (REGISTER_BAR, Some(register)) => {
                let (value, signal) = self.read_register(register);
                data.copy_from_slice(&value.to_le_bytes());
                if let Some(signal) = signal {
                    signal.raise();
                }
            }
            (REGISTER_BAR, None) if aligned_word(offset, data).is_some() => {
                let entry = self.state.lock().inbox.remote_entry;
                match self.role.read(offset, entry) {
                    Some(value) => data.copy_from_slice(&value.to_le_bytes()),
                    None => self.observers.bad_access(bar, offset, data, false),
                }
            }
            (DOORBELL_BAR, _) => match aligned_word(offset, data).and(layout::word_at(offset)) {
                Some(place) => data.copy_from_slice(&self.read_word(place)?.to_le_bytes()),
                None => self.observers.bad_access(bar, offset, data, false),
            },
            _ => self.observers.bad_access(bar, offset, data, false),
        }
        Ok(())
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) -> Result {
        let is_defined = match (bar, aligned_word(offset, data)) {
            (DOORBELL_BAR | PORT_DOORBELL_BAR, Some(value)) => match layout::word_at(offset) {
                Some(place) => self.write_word(place, value)?,
                None => layout::doorbell_at(offset).inspect(|&it| self.ring(it, None)).is_some(),
            },
            (REGISTER_BAR, Some(value)) => match Register::at(offset) {
                Some(register) => self.write_register(register, value)?,
                None => self.write_remote_register(offset, value),
            },
            (MSIX_BAR, _) => {
                self.state.lock().inbox.vectors.change(|it| it.write(offset, data))?;
                MsixTable::takes_write(offset, data)
            }
            _ => false,
        };
        if !is_defined {
            self.observers.bad_access(bar, offset, data, true);
        }
        Ok(())
    }
}

//! A message in its buffer, and what the name service says.

use core::fmt;

use crate::error::Error;
use crate::memory::{Memory, ReadMemory};
use crate::protocol::{BUFFER_SIZE, HEADER_SIZE, LARGEST_MESSAGE};

const NAME_SIZE: usize = 32;

/// The address to which an [`Announcement`] goes.
pub const NAME_SERVICE: u32 = 53;

/// One message, copied out of the shared memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    /// The sender's endpoint.
    pub source: u32,
    /// The receiver's endpoint.
    pub destination: u32,
    length: u16,
    bytes: [u8; LARGEST_MESSAGE],
}

impl Message {
    /// Fails if `data` is too long.
    pub fn new(source: u32, destination: u32, data: &[u8]) -> Result<Self, Error> {
        let mut bytes = [0; LARGEST_MESSAGE];
        bytes.get_mut(..data.len()).ok_or(Error::TooLong)?.copy_from_slice(data);
        let length = data.len().try_into().map_err(|_| Error::TooLong)?;
        Ok(Self { source, destination, length, bytes })
    }

    /// The payload.
    pub fn data(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    /// Fills the buffer of `size` bytes at `offset`, and returns how many are in use.
    pub(crate) fn write(
        &self,
        memory: &Memory,
        offset: usize,
        size: usize,
    ) -> Result<usize, Error> {
        let used = HEADER_SIZE + self.data().len();
        if used > size {
            return Err(Error::Corrupt("a buffer is too small for a message"));
        }
        let header = [self.source, self.destination, 0, self.length.into()].map(u32::to_le_bytes);
        memory.write(offset, header.as_flattened())?;
        memory.write(offset + HEADER_SIZE, self.data()).map(|()| used)
    }
}

/// Reads the buffer at `offset`, of which `size` bytes are in use.
pub fn read_message(
    memory: &(impl ReadMemory + ?Sized),
    offset: usize,
    size: usize,
) -> Result<Message, Error> {
    let mut header = [[0; 4]; 4];
    memory.read(offset, header.as_flattened_mut())?;
    let [source, destination, _, [low, high, ..]] = header;
    let length = u16::from_le_bytes([low, high]);
    if HEADER_SIZE + usize::from(length) > size.min(BUFFER_SIZE) {
        return Err(Error::Corrupt("a message is longer than its buffer"));
    }
    let mut bytes = [0; LARGEST_MESSAGE];
    memory.read(offset + HEADER_SIZE, &mut bytes[..length.into()])?;
    let [source, destination] = [source, destination].map(u32::from_le_bytes);
    Ok(Message { source, destination, length, bytes })
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({:#x} to {:#x}: {:?})", self.source, self.destination, self.data())
    }
}

/// News of a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement<'a> {
    /// Linux binds the driver that lists this name.
    pub name: &'a [u8],
    /// The service's endpoint.
    pub address: u32,
    /// Whether the service has ended, and not begun.
    pub is_withdrawn: bool,
}

impl<'a> Announcement<'a> {
    /// `None` for any other message.
    pub fn from_message(message: &'a Message) -> Option<Self> {
        let (name, rest) = message.data().split_at_checked(NAME_SIZE)?;
        let (&[address, flags], []) = rest.as_chunks() else { return None };
        (message.destination == NAME_SERVICE).then_some(Self {
            name: name[..NAME_SIZE - 1].split(|&byte| byte == 0).next()?,
            address: u32::from_le_bytes(address),
            is_withdrawn: u32::from_le_bytes(flags) & 1 != 0,
        })
    }

    /// Fails if the name does not fit.
    pub fn to_message(self) -> Result<Message, Error> {
        if !(1..NAME_SIZE).contains(&self.name.len()) || self.name.contains(&0) {
            return Err(Error::BadName);
        }
        let mut data = [0; NAME_SIZE + 8];
        data[..self.name.len()].copy_from_slice(self.name);
        let numbers = [self.address, self.is_withdrawn.into()].map(u32::to_le_bytes);
        data[NAME_SIZE..].copy_from_slice(numbers.as_flattened());
        Message::new(self.address, NAME_SERVICE, &data)
    }
}

//! Follows one split virtqueue from outside, while both ends may be writing to it.

use tandem_rpmsg::{ReadMemory, RingLayout, Role};

/// The shared memory.
pub(crate) type Read<'a> = &'a dyn ReadMemory;

pub(crate) fn number<const SIZE: usize>(read: Read, offset: usize) -> Option<usize> {
    let mut bytes = [0; 8];
    read.read(offset, &mut bytes[..SIZE]).ok().map(|()| usize::from_le_bytes(bytes))
}

/// The index of the available or used ring at `ring`.
pub(crate) fn index(read: Read, ring: usize) -> Option<u16> {
    number::<2>(read, ring + RingLayout::INDEX)?.try_into().ok()
}

/// What one end has done to a vring.
pub(crate) enum Change {
    /// It has handed over the buffer at this offset.
    Gave(usize),
    /// It has broken this rule, with these values.
    Violation(&'static str, String),
}

#[derive(Clone)]
pub(crate) struct Vring {
    pub(crate) layout: RingLayout,
    /// The two indices at the last look.
    pub(crate) offered: u16,
    pub(crate) returned: u16,
    /// By descriptor: how often it was offered, less how often it came back. Empty once an entry has been missed.
    lent: Vec<i32>,
    /// The host's address of the shared memory, as the first descriptor showed it.
    base: Option<usize>,
}

impl Vring {
    pub(crate) fn new(layout: RingLayout) -> Self {
        Self { layout, offered: 0, returned: 0, lent: vec![0; layout.size.into()], base: None }
    }

    /// What has happened since the last call. `None` if the ring moves too fast to be read now.
    pub(crate) fn look(&mut self, read: Read, memory_size: usize) -> Option<Vec<(Role, Change)>> {
        let RingLayout { available, used, size, .. } = self.layout;
        let indices = || index(read, available).zip(index(read, used));
        let (offered, returned) = indices()?;
        let outstanding = offered.wrapping_sub(returned);
        let [new_offers, new_returns] =
            [offered.wrapping_sub(self.offered), returned.wrapping_sub(self.returned)];
        let newest = |end: u16, count: u16| {
            (1..=count.min(size)).rev().map(move |back| end.wrapping_sub(back))
        };
        let offers = newest(offered, new_offers)
            .map(|index| (Role::Host, number::<2>(read, self.layout.available_entry(index))));
        let returns = newest(returned, new_returns)
            .map(|index| (Role::Remote, number::<4>(read, self.layout.used_entry(index))));
        let entries = Vec::from_iter(
            offers
                .chain(returns)
                .map(|(by, id)| (by, id, id.and_then(|id| self.descriptor(read, id)))),
        );
        if indices()? != (offered, returned) {
            return None;
        }
        (self.offered, self.returned) = (offered, returned);
        if outstanding > size {
            self.lent.clear();
            // The end whose index has moved further is the one that jumped.
            let by = if new_offers > new_returns { Role::Host } else { Role::Remote };
            let detail = format!(
                "the available index is {offered} and the used index {returned}, in a ring of {size}"
            );
            return Some(Vec::from_iter(
                (new_offers != new_returns)
                    .then_some((by, Change::Violation("an index jumps", detail))),
            ));
        }
        // If a whole ring of entries is new, its writer may already be overwriting the oldest, so stop
        // counting buffers. It cannot be if it has no buffer left: the host has offered all of them,
        // or the remote has returned all.
        if new_offers >= size && (new_offers, outstanding) != (size, size)
            || new_returns >= size && (new_returns, outstanding) != (size, 0)
        {
            self.lent.clear();
        }
        let mut changes = Vec::new();
        for (by, id, buffer) in entries {
            changes.push((by, self.take_entry(by, id?, buffer, memory_size)));
        }
        if let Some(id) = self.lent.iter().position(|count| !(0..=1).contains(count)) {
            let (by, what) = if self.lent[id] > 0 {
                (Role::Host, "offered")
            } else {
                (Role::Remote, "returned")
            };
            changes.push((
                by,
                Change::Violation(
                    "a buffer is used twice",
                    format!("descriptor {id} is {what} again"),
                ),
            ));
            self.lent.clear();
        }
        Some(changes)
    }

    /// The address and the length in descriptor `id`.
    fn descriptor(&self, read: Read, id: usize) -> Option<(usize, usize)> {
        let at = self.layout.descriptor(id.try_into().ok().filter(|&id| id < self.layout.size)?);
        number::<8>(read, at).zip(number::<4>(read, at + RingLayout::LENGTH))
    }

    fn take_entry(
        &mut self,
        by: Role,
        id: usize,
        buffer: Option<(usize, usize)>,
        memory_size: usize,
    ) -> Change {
        let Some((address, length)) = buffer else {
            self.lent.clear();
            return Change::Violation(
                "an entry names no descriptor",
                format!("it names {id}, in a ring of {}", self.layout.size),
            );
        };
        if let Some(count) = self.lent.get_mut(id) {
            *count += if by == Role::Host { 1 } else { -1 };
        }
        // A BAR is aligned to its size, so the low bits of any address in it are the offset.
        let offset = address % memory_size;
        if by == Role::Host
            && (*self.base.get_or_insert(address - offset) != address - offset
                || offset + length > memory_size)
        {
            let detail = format!("descriptor {id} has {length} bytes at {address:#x}");
            return Change::Violation("a descriptor is outside the shared memory", detail);
        }
        Change::Gave(offset)
    }
}

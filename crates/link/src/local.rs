//! A link whose two ends are in one process.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::end::{End, Membership, Request};
use crate::error::{Error, Refusal};

/// The in-process equivalent of a link's socket path, with the same rules for joining. Clones refer
/// to the same link.
#[derive(Clone, Default)]
pub struct LocalLink(Arc<Mutex<Vec<Arc<End>>>>);

impl LocalLink {
    /// Takes a free end, making the link if nobody is on it.
    pub fn join(&self, request: Request) -> Result<Membership, Error> {
        self.join_as(request, None)
    }

    /// Joins on the side of `former` again after a restart. `former` must have left the link.
    pub fn rejoin(&self, former: &End) -> Result<Membership, Error> {
        self.join_as(former.rejoin_request(), Some(former))
    }

    fn join_as(&self, request: Request, former: Option<&End>) -> Result<Membership, Error> {
        let mut ends = self.0.lock();
        let end = match ends.as_slice() {
            [] => End::first(request, former)?,
            [older] => {
                let end = End::second(older.offer(request, former.is_some())?)?;
                older.peer_arrived();
                end
            }
            _ => return Err(Refusal::Full.into()),
        };
        ends.push(end.clone());
        let (link, side) = (self.clone(), end.side());
        Ok(Membership::new(end, move || {
            let mut ends = link.0.lock();
            ends.retain(|end| end.side() != side);
            for survivor in ends.iter() {
                survivor.peer_left();
            }
        }))
    }
}

impl fmt::Debug for LocalLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LocalLink")
    }
}

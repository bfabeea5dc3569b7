//! Symbolic links that the guest makes.
//!
//! The server never follows a link, but the host's programs do, Tandem among them. A guest could
//! leave a link where a socket is, or where the next run writes its report. So a target that might
//! lead out is stored behind a prefix that makes it lead nowhere, and the guest sees it without.

use rustix::fs;
use rustix::io::Result;

use super::ShareServer;
use super::node::Node;
use super::wire::{Fields, Reply};

/// No path that begins like this resolves, since /dev/null is not a directory.
const DEAD_END: &[u8] = b"/dev/null/guest-link/";

/// Any `..` counts, even one that stays inside today, since the guest can move the link up later.
fn might_lead_out(target: &[u8]) -> bool {
    target.starts_with(b"/") || target.split(|&byte| byte == b'/').any(|name| name == b"..")
}

/// The target of `link` as the guest sees it.
pub(super) fn target_for_guest(link: &Node) -> Result<Vec<u8>> {
    let stored = fs::readlinkat(link, c"", Vec::new())?.into_bytes();
    Ok(match stored.strip_prefix(DEAD_END) {
        Some(target) => target.into(),
        None => stored,
    })
}

impl ShareServer {
    pub(super) fn symlink(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        let (parent, name, target) =
            (self.node(request.u32()?)?, request.name()?, request.string()?);
        let prefix = if might_lead_out(target) { DEAD_END } else { b"" };
        fs::symlinkat([prefix, target].concat(), parent, name.bytes())?;
        reply.qid(parent.child(name)?.qid(&self.root));
        Ok(())
    }

    pub(super) fn readlink(&self, request: &mut Fields, reply: &mut Reply) -> Result<()> {
        reply.string(&target_for_guest(self.node(request.u32()?)?)?)?;
        Ok(())
    }
}

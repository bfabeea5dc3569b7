//! Keeps a 9P2000.L client within its folder.
//!
//! The `p9` server never follows a symbolic link, but it counts on a chroot for the rest: it takes
//! `..` and slashes in names, opens devices and FIFOs, and knows no read-only mode.

use std::io;
use std::path::Path;

const ERROR: u8 = 7;
const STATFS: u8 = 8;
const OPEN: u8 = 12;
const CREATE: u8 = 14;
const READLINK: u8 = 22;
const GETATTR: u8 = 24;
const SETATTR: u8 = 26;
const READDIR: u8 = 40;
const FSYNC: u8 = 50;
const LOCK: u8 = 52;
const GETLOCK: u8 = 54;
const LINK: u8 = 70;
const MKDIR: u8 = 72;
const RENAMEAT: u8 = 74;
const UNLINKAT: u8 = 76;
const VERSION: u8 = 100;
const ATTACH: u8 = 104;
const FLUSH: u8 = 108;
const WALK: u8 = 110;
const READ: u8 = 116;
const WRITE: u8 = 118;
const CLUNK: u8 = 120;

const EPERM: u32 = 1;
const EACCES: u32 = 13;
const EINVAL: u32 = 22;
const EROFS: u32 = 30;
const EOPNOTSUPP: u32 = 95;

/// The access mode, O_CREAT and O_TRUNC.
const OPENS_TO_CHANGE: u32 = 0o1103;
const SETS_MODE: u32 = 1;
const SET_UID_OR_GID: u32 = 0o6000;
const FILE_TYPE: u32 = 0o170_000;
const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

/// An errno for the client.
type Checked<T = ()> = Result<T, u32>;

/// The rest of a message.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn array<const N: usize>(&mut self) -> Checked<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or(EINVAL)?;
        self.0 = rest;
        Ok(*field)
    }

    fn number(&mut self) -> Checked<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Passes one entry of a folder, and no path.
    fn name(&mut self) -> Checked {
        let length = u16::from_le_bytes(self.array()?).into();
        let name = self.0.split_off(..length).ok_or(EINVAL)?;
        if name == b".." || name.contains(&b'/') { Err(EACCES) } else { Ok(()) }
    }

    fn fid_and_name(&mut self) -> Checked {
        self.number().and_then(|_| self.name())
    }
}

pub(super) struct GuardedServer {
    server: p9::Server,
    read_only: bool,
}

impl GuardedServer {
    pub(super) fn new(folder: &Path, read_only: bool) -> io::Result<Self> {
        Ok(Self {
            server: p9::Server::new(folder, Default::default(), Default::default())?,
            read_only,
        })
    }

    pub(super) fn answer(&mut self, message: &[u8]) -> Vec<u8> {
        self.check(message).and_then(|()| self.pass(message)).unwrap_or_else(|errno| {
            let tag = message.get(5..7).unwrap_or(&[0xff; 2]);
            [&[11, 0, 0, 0, ERROR], tag, &errno.to_le_bytes()].concat()
        })
    }

    fn pass(&mut self, mut message: &[u8]) -> Checked<Vec<u8>> {
        let mut reply = Vec::new();
        self.server.handle_message(&mut message, &mut reply).map_or(Err(EINVAL), |()| Ok(reply))
    }

    fn check(&mut self, message: &[u8]) -> Checked {
        let mut fields = Fields(message);
        let [_, _, _, _, kind, _, _] = fields.array()?;
        match kind {
            VERSION | ATTACH | FLUSH | CLUNK | STATFS | GETATTR | READLINK | READDIR | READ
            | FSYNC | LOCK | GETLOCK => Ok(()),
            WALK => {
                let [.., low, high] = fields.array::<10>()?;
                (0..u16::from_le_bytes([low, high])).try_for_each(|_| fields.name())
            }
            OPEN => {
                let (fid, flags) = (fields.number()?, fields.number()?);
                if self.read_only && flags & OPENS_TO_CHANGE != 0 {
                    return Err(EROFS);
                }
                self.ordinary_type(fid).map(drop)
            }
            WRITE | CREATE | MKDIR | LINK | RENAMEAT | UNLINKAT | SETATTR if self.read_only => {
                Err(EROFS)
            }
            WRITE => Ok(()),
            CREATE => {
                fields.fid_and_name()?;
                let (_flags, mode) = (fields.number()?, fields.number()?);
                unprivileged(mode)
            }
            MKDIR | UNLINKAT => fields.fid_and_name(),
            LINK => fields.number().and_then(|_| fields.fid_and_name()),
            RENAMEAT => fields.fid_and_name().and_then(|()| fields.fid_and_name()),
            SETATTR => {
                let (fid, which, mode) = (fields.number()?, fields.number()?, fields.number()?);
                let is_file = self.ordinary_type(fid)? == REGULAR;
                if is_file && which & SETS_MODE != 0 { unprivileged(mode) } else { Ok(()) }
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    /// A device leads out of the folder, and a FIFO would block the server.
    fn ordinary_type(&mut self, fid: u32) -> Checked<u32> {
        let reply = self
            .pass(&[&[19, 0, 0, 0, GETATTR, 0, 0], &fid.to_le_bytes()[..], &[0xff; 8]].concat())?;
        // The header, the mask of valid fields and the qid come before the mode.
        let mode = Fields(reply.get(7 + 8 + 13..).ok_or(EINVAL)?).number()?;
        Some(mode & FILE_TYPE)
            .filter(|kind| [REGULAR, DIRECTORY, SYMLINK].contains(kind))
            .ok_or(EACCES)
    }
}

/// A set-uid program would hand the VMM's rights to whoever runs it on the host.
fn unprivileged(mode: u32) -> Checked {
    if mode & SET_UID_OR_GID == 0 { Ok(()) } else { Err(EPERM) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    const ROOT: u32 = 0;

    /// A hostile client, attached to `share` in a folder that also holds `secret`.
    struct Client {
        server: GuardedServer,
        outside: tempfile::TempDir,
        last_fid: u32,
    }

    fn numbers(values: &[u32]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    fn text(name: &str) -> Vec<u8> {
        [&u16::try_from(name.len()).unwrap().to_le_bytes(), name.as_bytes()].concat()
    }

    impl Client {
        fn new(read_only: bool) -> Self {
            let outside = tempfile::tempdir().unwrap();
            let share = outside.path().join("share");
            std::fs::create_dir_all(share.join("folder")).unwrap();
            std::fs::write(share.join("file"), "inside").unwrap();
            std::fs::write(outside.path().join("secret"), "outside").unwrap();
            symlink(outside.path().join("secret"), share.join("to-secret")).unwrap();
            symlink("..", share.join("up")).unwrap();
            assert!(
                std::process::Command::new("mkfifo")
                    .arg(share.join("fifo"))
                    .status()
                    .unwrap()
                    .success()
            );
            let mut client = Self {
                server: GuardedServer::new(&share, read_only).unwrap(),
                outside,
                last_fid: ROOT,
            };
            client
                .ask(ATTACH, &[numbers(&[ROOT, !0]), text(""), text(".."), numbers(&[0])])
                .unwrap();
            client
        }

        fn ask(&mut self, kind: u8, fields: &[Vec<u8>]) -> Checked<Vec<u8>> {
            let body = fields.concat();
            let size = u32::try_from(7 + body.len()).unwrap().to_le_bytes();
            let reply = self.server.answer(&[&size[..], &[kind, 1, 0], &body].concat());
            if reply[4] == ERROR {
                Err(Fields(&reply[7..]).number().unwrap())
            } else {
                Ok(reply[7..].to_vec())
            }
        }

        fn walk(&mut self, names: &[&str]) -> Checked<u32> {
            self.last_fid += 1;
            let count = vec![u8::try_from(names.len()).unwrap(), 0];
            self.ask(
                WALK,
                &[
                    numbers(&[ROOT, self.last_fid]),
                    count,
                    names.iter().flat_map(|name| text(name)).collect(),
                ],
            )?;
            Ok(self.last_fid)
        }

        fn read(&mut self, names: &[&str], flags: u32) -> Checked<Vec<u8>> {
            let fid = self.walk(names)?;
            self.ask(OPEN, &[numbers(&[fid, flags])])?;
            Ok(self.ask(READ, &[numbers(&[fid, 0, 0, 100])])?[4..].to_vec())
        }

        /// Every request that makes or removes `name`.
        fn changes(&mut self, name: &str) -> [Checked<Vec<u8>>; 6] {
            let (root, file, copy) =
                (numbers(&[ROOT]), self.walk(&["file"]).unwrap(), self.walk(&[]).unwrap());
            [
                self.ask(CREATE, &[numbers(&[copy]), text(name), numbers(&[1, 0o644, 0])]),
                self.ask(RENAMEAT, &[root.clone(), text(name), root.clone(), text("moved")]),
                self.ask(LINK, &[numbers(&[ROOT, file]), text(name)]),
                self.ask(UNLINKAT, &[root.clone(), text(name), numbers(&[0])]),
                self.ask(MKDIR, &[root.clone(), text(name), numbers(&[0o755, 0])]),
                self.ask(RENAMEAT, &[root.clone(), text("folder"), root, text(name)]),
            ]
        }

        fn set(&mut self, name: &str, which: u32, mode: u32) -> Checked<Vec<u8>> {
            let fid = self.walk(&[name]).unwrap();
            self.ask(SETATTR, &[numbers(&[fid, which, mode]), vec![0; 48]])
        }
    }

    #[test]
    fn no_name_or_link_leads_outside() {
        let mut client = Client::new(false);
        let secret = client.outside.path().join("secret");
        let (absolute, before) =
            (secret.to_str().unwrap(), secret.metadata().unwrap().permissions().mode());
        assert_eq!(client.read(&["file"], 0).unwrap(), b"inside");
        let paths: [&[&str]; 7] = [
            &["..", "secret"],
            &["folder", "..", "..", "secret"],
            &["../secret"],
            &[absolute],
            &["to-secret"],
            &["up", "secret"],
            &["fifo"],
        ];
        for names in paths {
            assert!(client.read(names, 0).is_err(), "{names:?}");
        }
        for name in ["../secret", "../new", "up/new", absolute, ".."] {
            assert!(client.changes(name).iter().all(|result| *result == Err(EACCES)), "{name}");
        }
        let sets_size = 8;
        let _ = [client.set("to-secret", SETS_MODE, 0o777), client.set("to-secret", sets_size, 0)];
        assert_eq!(client.set("file", SETS_MODE, 0o4755), Err(EPERM));
        assert_eq!(
            (std::fs::read(&secret).unwrap(), secret.metadata().unwrap().permissions().mode()),
            (b"outside".into(), before)
        );
        assert!(client.changes("new").iter().all(Result::is_ok));
    }

    #[test]
    fn a_read_only_share_takes_no_change() {
        let mut client = Client::new(true);
        assert!(client.changes("new").iter().all(|result| *result == Err(EROFS)));
        assert_eq!(client.set("file", SETS_MODE, 0), Err(EROFS));
        for flags in [0o1, 0o2, 0o1000] {
            assert_eq!(client.read(&["file"], flags), Err(EROFS));
        }
        assert_eq!(client.read(&["file"], 0).unwrap(), b"inside");
    }

    #[test]
    fn a_message_cut_anywhere_gets_an_error() {
        let mut client = Client::new(false);
        let message =
            [&[0, 0, 0, 0, WALK, 1, 0][..], &numbers(&[ROOT, 1]), &[1, 0], &text("file")].concat();
        (0..message.len())
            .for_each(|length| assert_eq!(client.server.answer(&message[..length])[4], ERROR));
    }
}

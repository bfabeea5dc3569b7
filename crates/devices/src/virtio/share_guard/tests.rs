//! Tests the guard against a hostile client. `fuzz/` does the same with random requests.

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
        client.attach(ROOT).unwrap();
        client
    }

    fn attach(&mut self, fid: u32) -> Checked {
        self.ask(ATTACH, &[numbers(&[fid, !0]), text(""), text(".."), numbers(&[0])]).map(drop)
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
fn the_root_stays_where_it_is_when_a_link_takes_its_path() {
    let parent = tempfile::tempdir().unwrap();
    let mut client = Client::new(true);
    let (theirs, ours) = (client.outside.path().to_owned(), parent.path().join("ours"));
    std::fs::create_dir_all(ours.join("share")).unwrap();
    client.server = GuardedServer::new(&ours.join("share"), true).unwrap();
    std::fs::rename(&ours, parent.path().join("moved")).unwrap();
    symlink(theirs, &ours).unwrap();
    client.attach(ROOT).unwrap();
    assert_eq!(client.walk(&["file"]), Err(2));
}

#[test]
fn only_fids_that_exist_count_towards_the_limit() {
    let mut client = Client::new(true);
    client.server.max_fids = 3;
    for _ in 0..10 {
        assert_eq!(client.walk(&["missing"]), Err(2));
        client.walk(&["folder", "missing"]).unwrap();
    }
    let [fid, _] = [(); 2].map(|()| client.walk(&["file"]).unwrap());
    assert_eq!((client.walk(&[]), client.attach(99)), (Err(EMFILE), Err(EMFILE)));
    client.ask(CLUNK, &[numbers(&[fid])]).unwrap();
    client.walk(&[]).unwrap();
    client.ask(VERSION, &[numbers(&[8192]), text("9P2000.L")]).unwrap();
    (0..3).for_each(|fid| client.attach(fid).unwrap());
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

//! Tests the server with an ordinary client and a hostile one. `fuzz/` sends it random requests.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use super::attributes::*;
use super::wire::kind::*;
use super::*;

const ROOT: u32 = 0;

/// A hostile client, attached to `share` in a folder that also holds `secret`.
struct Client {
    server: ShareServer,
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
        let mut client =
            Self { server: ShareServer::new(&share, read_only).unwrap(), outside, last_fid: ROOT };
        client.attach(ROOT).unwrap();
        client
    }

    fn attach(&mut self, fid: u32) -> Result<()> {
        self.ask(ATTACH, &[numbers(&[fid, !0]), text(""), text(".."), numbers(&[0])]).map(drop)
    }

    fn ask(&mut self, kind: u8, fields: &[Vec<u8>]) -> Result<Vec<u8>> {
        let body = fields.concat();
        let size = u32::try_from(7 + body.len()).unwrap().to_le_bytes();
        let reply = self.server.answer(&[&size[..], &[kind, 1, 0], &body].concat());
        if reply[4] == ERROR {
            Err(Errno::from_raw_os_error(Fields(&reply[7..]).u32().unwrap().cast_signed()))
        } else {
            Ok(reply[7..].to_vec())
        }
    }

    fn walk(&mut self, names: &[&str]) -> Result<u32> {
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

    fn path(&self, name: &str) -> PathBuf {
        self.outside.path().join("share").join(name)
    }

    fn metadata(&self, name: &str) -> Metadata {
        self.path(name).symlink_metadata().unwrap()
    }

    fn open(&mut self, names: &[&str], flags: u32) -> Result<u32> {
        let fid = self.walk(names)?;
        self.ask(OPEN, &[numbers(&[fid, flags])])?;
        Ok(fid)
    }

    fn create(&mut self, name: &str, flags: u32, mode: u32) -> Result<u32> {
        let fid = self.walk(&[])?;
        self.ask(CREATE, &[numbers(&[fid]), text(name), numbers(&[flags, mode, 0])])?;
        Ok(fid)
    }

    fn write(&mut self, fid: u32, byte: u8) -> Result<Vec<u8>> {
        self.ask(WRITE, &[numbers(&[fid, 0, 0, 1]), vec![byte]])
    }

    fn read(&mut self, names: &[&str], flags: u32) -> Result<Vec<u8>> {
        let fid = self.open(names, flags)?;
        Ok(self.ask(READ, &[numbers(&[fid, 0, 0, 100])])?[4..].to_vec())
    }

    /// Every request that makes or removes `name`.
    fn changes(&mut self, name: &str) -> [Result<Vec<u8>>; 10] {
        let (root, file, copy) =
            (numbers(&[ROOT]), self.walk(&["file"]).unwrap(), self.walk(&[]).unwrap());
        [
            self.ask(CREATE, &[numbers(&[copy]), text(name), numbers(&[1, 0o644, 0])]),
            self.ask(RENAMEAT, &[root.clone(), text(name), root.clone(), text("moved")]),
            self.ask(LINK, &[numbers(&[ROOT, file]), text(name)]),
            self.ask(UNLINKAT, &[root.clone(), text(name), numbers(&[0])]),
            self.ask(SYMLINK, &[root.clone(), text(name), text("file"), numbers(&[0])]),
            self.ask(UNLINKAT, &[root.clone(), text(name), numbers(&[0])]),
            self.ask(MKNOD, &[root.clone(), text(name), numbers(&[0o100_644, 0, 0, 0])]),
            self.ask(UNLINKAT, &[root.clone(), text(name), numbers(&[0])]),
            self.ask(MKDIR, &[root.clone(), text(name), numbers(&[0o755, 0])]),
            self.ask(RENAMEAT, &[root.clone(), text("folder"), root, text(name)]),
        ]
    }

    fn set(&mut self, name: &str, which: u32, mode: u32) -> Result<Vec<u8>> {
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
        assert!(client.changes(name).iter().all(|result| *result == Err(Errno::ACCESS)), "{name}");
    }
    let _ = [client.set("to-secret", SET_MODE, 0o777), client.set("to-secret", SET_SIZE, 0)];
    assert_eq!(client.set("file", SET_MODE, 0o4755), Err(Errno::PERM));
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
    client.server = ShareServer::new(&ours.join("share"), true).unwrap();
    std::fs::rename(&ours, parent.path().join("moved")).unwrap();
    symlink(theirs, &ours).unwrap();
    client.attach(ROOT).unwrap();
    assert_eq!(client.walk(&["file"]), Err(Errno::NOENT));
}

#[test]
fn only_fids_that_exist_count_towards_the_limit() {
    let mut client = Client::new(true);
    client.server.max_fids = 3;
    for _ in 0..10 {
        assert_eq!(client.walk(&["missing"]), Err(Errno::NOENT));
        client.walk(&["folder", "missing"]).unwrap();
    }
    let [fid, _] = [(); 2].map(|()| client.walk(&["file"]).unwrap());
    assert_eq!((client.walk(&[]), client.attach(99)), (Err(Errno::MFILE), Err(Errno::MFILE)));
    client.ask(CLUNK, &[numbers(&[fid])]).unwrap();
    client.walk(&[]).unwrap();
    client.ask(VERSION, &[numbers(&[8192]), text("9P2000.L")]).unwrap();
    (0..3).for_each(|fid| client.attach(fid).unwrap());
}

#[test]
fn a_read_only_share_takes_no_change() {
    let mut client = Client::new(true);
    assert!(client.changes("new").iter().all(|result| *result == Err(Errno::ROFS)));
    assert_eq!(client.set("file", SET_MODE, 0), Err(Errno::ROFS));
    for flags in [0o1, 0o2, 0o1000] {
        assert_eq!(client.read(&["file"], flags), Err(Errno::ROFS));
    }
    let fid = client.open(&["file"], 0).unwrap();
    assert_eq!(client.write(fid, b'x'), Err(Errno::ROFS));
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

#[test]
fn a_link_is_moved_and_changed_but_never_followed() {
    let mut client = Client::new(false);
    let (root, secret) = (numbers(&[ROOT]), client.outside.path().join("secret"));
    let state = |it: Metadata| (it.mode(), it.nlink(), it.len(), it.ctime(), it.ctime_nsec());
    let before = state(secret.metadata().unwrap());
    client.ask(RENAMEAT, &[root.clone(), text("to-secret"), root, text("link")]).unwrap();
    let link = client.walk(&["link"]).unwrap();
    assert_eq!(client.ask(READLINK, &[numbers(&[link])]), Ok(text(secret.to_str().unwrap())));

    assert_eq!(client.open(&["link"], 0), Err(Errno::LOOP));
    assert_eq!(client.create("link", 0o1002, 0o644), Err(Errno::LOOP));
    assert_eq!(client.set("link", SET_SIZE, 0), Err(Errno::LOOP));
    assert_eq!(client.set("link", SET_MODE, 0o777), Err(Errno::OPNOTSUPP));
    assert_eq!(client.create("up", 1, 0o644), Err(Errno::LOOP));
    client.set("link", SET_MTIME | MTIME_GIVEN, 0).unwrap();
    client.ask(LINK, &[numbers(&[ROOT, link]), text("twin")]).unwrap();
    assert!(client.metadata("twin").is_symlink());
    assert_eq!(client.metadata("link").mtime(), 0);
    assert_eq!(state(secret.metadata().unwrap()), before);
}

#[test]
fn a_link_that_the_client_makes_leads_the_host_nowhere_outside() {
    let mut client = Client::new(false);
    let absolute = client.outside.path().join("secret").to_str().unwrap().to_owned();
    let targets =
        ["file", "../secret", "folder/../../secret", "..", &absolute, "/dev/null/guest-link/file"];
    for (index, target) in targets.into_iter().enumerate() {
        let name = index.to_string();
        client.ask(SYMLINK, &[numbers(&[ROOT]), text(&name), text(target), numbers(&[0])]).unwrap();
        assert_eq!(client.path(&name).exists(), target == "file", "{target}");
        let link = client.walk(&[&name]).unwrap();
        assert_eq!(client.ask(READLINK, &[numbers(&[link])]), Ok(text(target)));
        let attributes = client.ask(GETATTR, &[numbers(&[link, !0, !0])]).unwrap();
        assert_eq!(Fields(&attributes[49..]).u64(), Ok(target.len() as u64));
    }
}

#[test]
fn no_special_or_set_id_file_is_made_or_changed() {
    let mut client = Client::new(false);
    for mode in [0o010_644, 0o020_644, 0o060_644, 0o140_644, 0o104_755] {
        let fields = [numbers(&[ROOT]), text("new"), numbers(&[mode, 1, 3, 0])];
        assert_eq!(client.ask(MKNOD, &fields), Err(Errno::PERM));
    }
    assert_eq!(client.create("new", 1, 0o2755), Err(Errno::PERM));
    assert_eq!(client.create("fifo", 1, 0o644), Err(Errno::ACCESS));
    assert_eq!(client.set("fifo", SET_MODE, 0o666), Err(Errno::ACCESS));
    std::fs::set_permissions(client.path("file"), PermissionsExt::from_mode(0o4755)).unwrap();
    assert_eq!(client.open(&["file"], 1), Err(Errno::PERM));
    assert_eq!(client.set("file", SET_SIZE, 0), Err(Errno::PERM));
}

#[test]
fn a_large_folder_with_a_name_that_is_not_utf8_is_listed_whole() {
    let mut client = Client::new(true);
    let mut names = BTreeSet::from_iter((0..1000).map(|it| format!("file-{it}").into_bytes()));
    names.extend([b"caf\xe9".into(), vec![b'x'; 255]]);
    for name in &names {
        std::fs::write(client.path("folder").join(OsStr::from_bytes(name)), "").unwrap();
    }
    names.extend([b".".into(), b"..".into()]);
    let (fid, mut offset, mut listed) = (client.open(&["folder"], 0).unwrap(), 0u64, Vec::new());
    loop {
        let fields = [numbers(&[fid]), offset.to_le_bytes().into(), numbers(&[500])];
        let reply = client.ask(READDIR, &fields).unwrap();
        let mut entries = Fields(&reply);
        match entries.u32().unwrap() {
            0 => break,
            count => assert!(count <= 500 && listed.len() < names.len()),
        }
        while entries.bytes(13).is_ok() {
            offset = entries.u64().unwrap();
            entries.u8().unwrap();
            listed.push(entries.string().unwrap().to_vec());
        }
    }
    listed.sort();
    assert_eq!(listed, Vec::from_iter(names));
}

#[test]
fn times_keep_their_nanoseconds() {
    let mut client = Client::new(false);
    let fid = client.walk(&["file"]).unwrap();
    let times = numbers(&[5, 0, 6, 0, 7, 0, 123_456_789, 0]);
    let which = SET_ATIME | ATIME_GIVEN | SET_MTIME | MTIME_GIVEN;
    client.ask(SETATTR, &[numbers(&[fid, which]), vec![0; 20], times.clone()]).unwrap();
    assert_eq!(client.metadata("file").mtime_nsec(), 123_456_789);
    assert_eq!(client.ask(GETATTR, &[numbers(&[fid, !0, !0])]).unwrap()[73..105], times);
    client.set("file", SET_MTIME, 0).unwrap();
    assert!(client.metadata("file").mtime() > 7 && client.metadata("file").atime() == 5);
}

/// Any usual umask takes a bit from these modes.
#[test]
fn the_hosts_umask_is_not_applied() {
    let mut client = Client::new(false);
    client.create("new", 1, 0o666).unwrap();
    client.ask(MKDIR, &[numbers(&[ROOT]), text("made"), numbers(&[0o777, 0])]).unwrap();
    assert_eq!(["new", "made"].map(|name| client.metadata(name).mode() & 0o777), [0o666, 0o777]);
}

#[test]
fn open_flags_mean_what_they_do_on_a_disk() {
    let mut client = Client::new(false);
    assert_eq!(client.create("file", 0o301, 0o644), Err(Errno::EXIST));
    let appender = client.create("file", 0o2101, 0o644).unwrap();
    client.write(appender, b'!').unwrap();
    assert_eq!(client.read(&["file"], 0).unwrap(), b"inside!");
    let reader = client.open(&["file"], 0).unwrap();
    assert_eq!(client.write(reader, b'x'), Err(Errno::BADF));
    assert_eq!(client.read(&["file"], 0o1002).unwrap(), b"");
}

#[test]
fn a_reply_is_no_larger_than_was_asked_or_agreed() {
    let mut client = Client::new(true);
    std::fs::write(client.path("file"), [0; 10_000]).unwrap();
    client.ask(VERSION, &[numbers(&[8192]), text("9P2000.L")]).unwrap();
    client.attach(ROOT).unwrap();
    let fid = client.open(&["file"], 0).unwrap();
    for (asked, given) in [(0, 0), (3, 3), (u32::MAX, 8192 - 11)] {
        let reply = client.ask(READ, &[numbers(&[fid, 0, 0, asked])]).unwrap();
        assert_eq!((&reply[..4], reply.len() - 4), (&numbers(&[given])[..], given as usize));
    }
}

//! 9p requests to a share that holds links to the outside, on a thread under the share's filter.

use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use tandem_devices::virtio::ShareServer;
use tandem_sandbox::{Access, Grant, Role, Sandbox};

use crate::input::Input;

const SECRET: &[u8] = b"of the host";
const OPENED: u8 = 13;

/// Each request's number and fields: a **f**id, a **n**ame, a list of names to **w**alk, open
/// fla**g**s, a **m**ode, **d**ata, or a number of 1, 2, 4 or 8 bytes.
#[rustfmt::skip]
const REQUESTS: &[(u8, &str)] = &[
    (110, "ffw"), (110, "ffw"), (110, "ffw"), (110, "ffw"), (12, "fg"), (12, "fg"), (116, "f84"),
    (118, "f8d"), (120, "f"), (104, "f4nn4"), (14, "fngm4"), (72, "fnm4"), (70, "ffn"), (74, "fnfn"),
    (76, "fn4"), (26, "f4m4488888"), (24, "f8"), (22, "f"), (40, "f84"), (50, "f4"), (8, "f"),
    (52, "f14884n"), (54, "f1884n"), (108, "2"), (16, "fnn4"), (18, "fnm444"), (20, "ffn"), (122, "f"),
    (30, "ffn"),
];

#[rustfmt::skip]
const NAMES: &[&[u8]] = &[
    b"file", b"folder", b"up", b"to-secret", b"secret", b"new", b"", b".", b"..", b"..\0", b"../secret",
    b"up/new",
];

fn name(input: &mut Input) -> Vec<u8> {
    let name = input.pick(NAMES);
    [&u16::try_from(name.len()).unwrap().to_le_bytes(), name].concat()
}

fn field(kind: char, input: &mut Input) -> Vec<u8> {
    let word = |value: u32| value.to_le_bytes().to_vec();
    match kind {
        'f' => word(input.pick(&[0, 0, 1, 1, 2, 3])),
        'n' => name(input),
        'w' => {
            let count = input.pick(&[0, 1, 1, 1, 2, 3]);
            [count, 0].into_iter().chain((0..count).flat_map(|_| name(input))).collect()
        }
        'g' => word(input.pick(&[0, 0, 1, 2, 0o1002, 0o102, 0o2001, 0o200_000])),
        'm' => word(input.pick(&[0o755, 0o777, 0o4755, 0o2755, 0o100_644, 0o010_644])),
        'd' => [word(3), b"new".into()].concat(),
        width => {
            let any = input.byte().into();
            let value: u64 = input.pick(&[0, 0, 1, 8, 100, any]);
            value.to_le_bytes()[..width.to_digit(10).unwrap() as usize].into()
        }
    }
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&u32::try_from(7 + body.len()).unwrap().to_le_bytes()[..], &[kind, 0, 0], body].concat()
}

fn request(input: &mut Input) -> Vec<u8> {
    let (kind, fields) = input.pick(REQUESTS);
    let mut request = frame(kind, &Vec::from_iter(fields.chars().flat_map(|it| field(it, input))));
    if input.one_in(16) {
        input.spoil(&mut request, 2);
    }
    request
}

/// By path: the mode, the owner, the size and the time of the last change.
fn survey(folder: &Path) -> BTreeMap<PathBuf, [u64; 4]> {
    let file = folder.symlink_metadata().unwrap();
    let state =
        [file.mode().into(), file.uid().into(), file.len(), file.mtime_nsec().cast_unsigned()];
    let entries = folder.read_dir().into_iter().flatten().filter(|_| file.is_dir());
    let below = entries.flat_map(|entry| survey(&entry.unwrap().path()));
    below.chain([(folder.into(), state)]).collect()
}

/// Nothing outside is read or changed, nor anything inside a read-only share, and no request meets
/// the filter. Landlock lets it at the outside too, since the server must hold without that.
pub fn share(bytes: &[u8]) -> bool {
    let (input, outside) = (&mut Input(bytes), tempfile::tempdir().unwrap());
    let (share, read_only) = (outside.path().join("share"), input.one_in(2));
    std::fs::create_dir_all(share.join("folder")).unwrap();
    std::fs::write(share.join("file"), "inside").unwrap();
    std::fs::write(outside.path().join("secret"), SECRET).unwrap();
    symlink("../secret", share.join("to-secret")).unwrap();
    symlink("..", share.join("up")).unwrap();
    let protected = || {
        let mut files = survey(outside.path());
        let is_set_id = |[mode, ..]: &[u64; 4]| mode & 0o170_000 == 0o100_000 && mode & 0o6000 != 0;
        assert!(!files.values().any(is_set_id));
        files.retain(|path, _| read_only || !path.starts_with(&share));
        files
    };
    let before = protected();

    let mut requests = vec![frame(104, &[0; 16])];
    requests.extend(std::iter::from_fn(|| input.has_more().then(|| request(input))));
    let mut server = ShareServer::new(&share, read_only).unwrap();
    let (sender, replies) = mpsc::channel();
    let serve = move || requests.iter().for_each(|it| sender.send(server.answer(it)).unwrap());
    let sandbox = Sandbox::new(&[Grant(outside.path().into(), Access::WriteShare)]).unwrap();
    let thread = sandbox.clone().around(|| tandem_sandbox::spawn("share", Role::Share, serve));
    thread.unwrap().join().unwrap();

    let replies = Vec::from_iter(replies);
    sandbox.check().unwrap();
    assert_eq!(protected(), before);
    assert!(!replies.concat().windows(SECRET.len()).any(|bytes| bytes == SECRET));
    replies.iter().any(|reply| reply[4] == OPENED)
}
